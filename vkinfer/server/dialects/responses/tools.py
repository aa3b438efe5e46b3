"""The kinds of tool that a request to the Responses API can offer, and the functions that the model sees for them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from vkinfer.engine import request as neutral
from vkinfer.server.bodies import Body, ToolName
from vkinfer.server.errors import ApiError


class _Callable(Body):
    """A tool that the model sees as a function."""

    HINTS = ("defer_loading", "allowed_callers", "output_schema")
    name: ToolName
    description: str = ""


class _Function(_Callable):
    type: Literal["function"]
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False

    def neutral(self) -> neutral.Tool:
        return neutral.Tool(self.name, self.description, self.parameters, self.strict)


class SearchTool(_Callable):
    """The client's own search for further tools."""

    type: Literal["tool_search"]
    name: ToolName = Field("tool_search", exclude=True)
    execution: Literal["client"]
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})

    def neutral(self) -> neutral.Tool:
        return neutral.Tool(self.name, self.description, self.parameters)


class _InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(_Callable):
    """It takes free text. Templates know only functions, so it becomes one whose only parameter is that text."""

    type: Literal["custom"]
    format: _InputFormat = _InputFormat()

    def neutral(self) -> neutral.Tool:
        text, grammar = {"type": "string", "description": "The tool's whole input, as plain text."}, self.format
        if grammar.definition and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar.definition:
            text["description"] += f" It must fit this Lark grammar:\n{grammar.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return neutral.Tool(self.name, self.description, schema, strict="pattern" in text)


class _Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[_Function | CustomTool, Field(discriminator="type")]]


class _BuiltIn(Body):
    """One of OpenAI's own tools, such as `web_search`. A request doesn't describe it, so the model can't be told."""

    type: Literal["built_in"]
    kind: str


def _marking_built_in(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") in (None, "function", "custom", "namespace", "built_in"):
        return tool
    searches = (tool["type"], tool.get("execution")) == ("tool_search", "client")
    return tool if searches else {"type": "built_in", "kind": tool["type"]}


OfferedTool = Annotated[
    _Function | CustomTool | SearchTool | _Namespace | _BuiltIn,
    Field(discriminator="type"),
    BeforeValidator(_marking_built_in),
]


class Toolbox:
    """A request's tools as one flat list of functions, and the way back from a function's name to its tool."""

    def __init__(self, tools: Sequence[OfferedTool], ignored: list[str]) -> None:
        found: dict[tuple[str, str], _Function | CustomTool | SearchTool] = {}
        about: dict[str, str] = {}
        for tool in tools:
            if isinstance(tool, _BuiltIn):
                ignored.append(f"tools.{tool.kind}")
            elif isinstance(tool, _Namespace):
                found |= {(tool.name, member.name): member for member in tool.tools}
                about[tool.name] = tool.description
            else:
                found["", tool.name] = tool
        self.functions: list[neutral.Tool] = []
        self.tools: dict[str, tuple[str, _Function | CustomTool | SearchTool]] = {}
        """By the name that the model sees, each tool's namespace and the tool."""
        self._names: dict[tuple[str, str], str] = {}
        uses = Counter(name for _, name in found)
        for (namespace, name), member in found.items():
            function = member.neutral()
            if namespace:  # prompts speak of tools by their own names, so only those that clash get longer ones
                heading = f"[{namespace}] {about.pop(namespace, '')}".strip()
                flat = name if uses[name] == 1 else f"{namespace}__{name}"
                function = replace(function, name=flat, description=f"{heading}\n{function.description}")
            if function.name in self.tools:
                raise ApiError(400, f"Two tools would both be called {function.name!r}. Rename one.", "tools")
            if isinstance(member, CustomTool) and member.format.definition and not function.strict:
                ignored.append(f"tools.{name}.format")  # it is shown to the model, but not enforced
            self.functions.append(function)
            self.tools[function.name], self._names[namespace, name] = (namespace, member), function.name

    def name(self, namespace: str, name: str) -> str:
        return self._names.get((namespace, name), name)
