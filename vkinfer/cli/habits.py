"""The flags that people bring from llama.cpp and Ollama: `-m` is taken, and the others get a sentence of advice."""

from itertools import islice
from typing import Any

from typer.core import TyperCommand, TyperOption

_MODEL_FLAGS = ("-m", "--model", "-hf", "--hf-repo")

# What vkinfer does instead. A command's own flag of the same name comes first.
_ADVICE = {
    "-ngl --gpu-layers --n-gpu-layers -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -fit --fit": (
        "It runs every layer on the GPU, and by itself leaves the weights that don't fit there in host memory. "
        "--max-memory limits what it takes of the GPU."
    ),
    "--moe-cache-mib": "It caches experts whenever they don't fit, in all that is free of the GPU or of --max-memory.",
    "-sm --split-mode -ts --tensor-split -mg --main-gpu -dev": (
        "--device chooses the GPU. Most commands also take a list, such as 0,1, and divide the layers among those."
    ),
    "-t --threads -tb --threads-batch --numa": "The device does all the arithmetic, so there are no threads to set.",
    "-fa --flash-attn": "It always uses flash attention.",
    "-b --batch-size -ub --ubatch-size": "It chooses the size of each step from the device and its memory.",
    "-cb --cont-batching -kvu --kv-unified": "Requests are always batched, and share one pool of memory.",
    "-ctk --cache-type-k -ctv --cache-type-v": "--kv-type sets the format of both the keys and the values.",
    "--mlock --mmap --no-mmap": "It copies the weights from the file as it loads, and they stay where it put them.",
    "--jinja": "It always renders the model's Jinja chat template.",
    "-cnv --conversation -i --interactive -if --interactive-first": "`vkinfer chat MODEL` holds a conversation.",
    "-no-cnv --no-conversation -st --single-turn": "`run` answers once, and with --raw it uses no chat template.",
    "--no-display-prompt": "It never prints the prompt.",
    "--verbose": "On a terminal, the speed follows every reply.",
    "--keepalive": "A model stays loaded until the command ends, or until a server needs its memory for another.",
    "--mirostat --typical --typical-p --top-nsigma --dry-multiplier --xtc-probability --dynatemp-range --samplers": (
        "Its samplers are the temperature, top-k, top-p, min-p, the three penalties and --logit-bias."
    ),
    "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale": "It takes RoPE's settings from the model's file.",
    "--lora-scaled": "--lora PATH:SCALE gives an adapter its scale.",
    "--grammar --grammar-file": "A request to the server, or a record of `run --batch`, can have a `grammar`.",
    "--format": 'In `run`, --json-schema \'{"type": "object"}\' asks for any JSON object.',
    "--hidethinking --reasoning-budget": "--no-think switches reasoning off, and hides any that still comes.",
}
_OTHER_NAMES = {
    "--ctx-size": "--ctx",
    "--predict --n-predict": "--max-tokens",
    "-sys --system-prompt": "--system",
    "-s": "--seed",
    "-l": "--logit-bias",
    "--temperature": "--temp",
    "-r --reverse-prompt": "--stop",
    "-j -jf --json-schema-file": "--json-schema",
    "--chat-template-file": "--chat-template",
    "-md --model-draft": "--draft",
    "-np": "--parallel",
    "-ts": "--tensor-split",
}


class ModelCommand(TyperCommand):
    """A command that looks for those flags before it parses its own, which would read `-ngl` as `-n gl`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        model = next((each for each in self.params if each.name == "model"), None)
        if model is None or ctx.resilient_parsing:  # the second is the shell, completing half of a line
            return super().parse_args(ctx, args)
        options = (each for each in self.params if isinstance(each, TyperOption))
        own = {name: option for option in options for name in option.opts}
        advice = {name: text for names, text in _ADVICE.items() for name in names.split()}
        for names, ours in _OTHER_NAMES.items():
            advice |= dict.fromkeys(names.split() if ours in own else (), f"Here it is called {ours}.")

        models, others, words = [], [], iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if word == "--":
                others += [word, *words]
            elif name in own:
                is_whole = equals or own[name].is_flag
                others += [word] if is_whole else [word, *islice(words, 1)]  # a value is never taken for a flag
            elif name in _MODEL_FLAGS:
                models.append(value if equals else next(words, ""))
                if not models[-1] or models[-1].startswith("-"):
                    ctx.fail(f"{name} needs the name of a model after it.")
            elif name in advice:
                ctx.fail(f"vkinfer has no {name}. {advice[name]}")
            else:
                others.append(word)
        if len(models) > 1 and model.nargs == 1:
            ctx.fail(f"This command takes one model, not {len(models)}.")
        return super().parse_args(ctx, [*models, *others])
