"""A template from a downloaded file can fail, but can't reach Python, hang or fill the memory."""

import pytest
from jinja2 import TemplateError

from vkinfer.text import sandbox
from vkinfer.text.sandbox import SandboxedTemplate


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a guard that is missing fails its test, and doesn't take the machine's memory."""
    monkeypatch.setattr(sandbox, "MAX_SIZE", 10_000)
    monkeypatch.setattr(sandbox, "MAX_TOTAL", 100_000)


def render(source):
    return SandboxedTemplate(source).render({"messages": [{"role": "user"}], "text": "a\n" * 500})


def repeated(step):
    return f"{{% set ns = namespace(x='ab') %}}{{% for _ in range(20) %}}{{% set ns.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].clear() }}",
        "{{ 'a'.ljust(9) }}",
        "{{ 'a' | center(9) }}",
        "{{ lipsum(1) }}",
    ],
)
def test_what_is_out_of_reach(source):
    with pytest.raises(TemplateError, match=r"unsafe|undefined|No filter"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99) %}{{ text }}{% endfor %}",
        "{% set x %}{% for _ in range(99) %}{{ text }}{% endfor %}{% endset %}",
        "{% for _ in range(999) %}{% set x = text + text %}{% endfor %}",
        "{% for _ in range(999) %}{% set x = text[1:] %}{% endfor %}",
        repeated("ns.x + ns.x"),
        repeated("ns.x ~ ns.x"),
        repeated("[ns.x, ns.x]"),
        repeated("(ns.x, ns.x)"),
        repeated("{1: ns.x, 2: ns.x}"),
        repeated("dict(a=ns.x, b=ns.x)"),
        repeated("[ns.x, ns.x] | tojson"),
        "{{ [[[1]]] | tojson(indent=9000) }}",
        "{{ 10 ** 5000 > 0 }}",
        "{% set ns = namespace(x=3) %}{% for _ in range(16) %}{% set ns.x = ns.x * ns.x %}{% endfor %}",
    ],
)
def test_growth_is_stopped(source):
    with pytest.raises(TemplateError, match=r"too much text|huge number"):
        render(source)


@pytest.mark.parametrize(
    "expression",
    [
        "text * 99",
        "99 * [text]",
        "text.replace('a', text)",
        "text | replace('a', text)",
        "text.join(text)",
        "text | join(text)",
        "text | indent(width=999)",
        "'%99999d' % 1",
        "'%*d' % (99999, 1)",
        "'%99999d' | format(1)",
        "'{:>99999}'.format(1)",
        "'{:{}}'.format(1, 99999)",
        "('{0}' * 99).format(text)",
    ],
)
def test_a_huge_value_is_refused_before_it_is_made(expression, monkeypatch):
    monkeypatch.setattr(sandbox._Budget, "charge", lambda self, value: value)
    with pytest.raises(TemplateError, match="too much text"):
        render(f"{{% set x = {expression} %}}")


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in text %}{% for b in text %}{% for c in text if false %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    ],
)
def test_endless_work_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(TemplateError, match="runs for more than"):
        render(source)


def test_a_huge_source_is_refused():
    with pytest.raises(TemplateError, match="longer than"):
        render("a" * (sandbox.MAX_SOURCE + 1))


def test_each_rendering_has_its_own_budget():
    template = SandboxedTemplate("{{ 'a' * 9000 }}")
    assert {len(template.render({})) for _ in range(20)} == {9000}
