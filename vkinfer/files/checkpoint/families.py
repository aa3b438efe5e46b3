"""The kinds of checkpoint that can be converted, by the `model_type` in config.json."""

from collections.abc import Callable
from dataclasses import dataclass

from gguf import GGUFWriter

from vkinfer.files.checkpoint import deepseek, gemma, gpt2, granite, lfm2, llama, nemotron, qwen, qwen4, qwen_hybrid
from vkinfer.files.checkpoint.module import Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.vocabulary import describe_vocabulary


@dataclass(frozen=True)
class Family:
    architecture: str | Callable[[Json], str]
    """GGUF's name for it, which may depend on the configuration."""
    describe: Callable[[Checkpoint, GGUFWriter], Weights]
    """Gives the writer the hyperparameters, and returns the weights under their GGUF names."""
    makers_code: str = ""
    """The class that its makers' checkpoints name in `auto_map`, from before transformers had the family."""
    vocabulary: Callable[[Checkpoint, GGUFWriter], None] = describe_vocabulary


FAMILIES = {
    "llama": Family("llama", llama.describe_llama),
    "mistral": Family("llama", llama.describe_mistral),
    "qwen2": Family("qwen2", qwen.describe_qwen2),
    "qwen3": Family("qwen3", qwen.describe_qwen3),
    "qwen3_moe": Family("qwen3moe", qwen.describe_qwen3),
    "qwen3_vl": Family("qwen3vl", qwen.describe_qwen3_vl),
    "qwen3_vl_moe": Family("qwen3vlmoe", qwen.describe_qwen3_vl),
    "qwen3_next": Family("qwen3next", qwen_hybrid.describe_qwen3_next),
    "qwen3_5": Family("qwen35", qwen_hybrid.describe_qwen35),
    "qwen3_5_moe": Family("qwen35moe", qwen_hybrid.describe_qwen35),
    "qwen4": Family("qwen4exp", qwen4.describe),
    "qwen4_moe": Family("qwen4exp", qwen4.describe),
    "qwen4_exp": Family("qwen4exp", qwen4.describe),
    "mistral3": Family("mistral3", llama.describe_mistral3),
    "ministral3": Family("mistral3", llama.describe_mistral3),
    "idefics3": Family("llama", llama.describe_llama),
    "smolvlm": Family("llama", llama.describe_llama),
    "smollm3": Family("smollm3", llama.describe_smollm3),
    "gemma2": Family("gemma2", gemma.describe_gemma2),
    "granite": Family("granite", granite.describe_granite3),
    "granitemoe": Family("granitemoe", granite.describe_granite3_moe),
    "granitemoeshared": Family("granitemoe", granite.describe_granite3_moe),
    "granitemoehybrid": Family(granite.granite4_architecture, granite.describe_granite4),
    "deepseek_v2": Family("deepseek2", deepseek.describe_v2, "modeling_deepseek.DeepseekV2ForCausalLM"),
    "deepseek_v3": Family("deepseek2", deepseek.describe_v3, "modeling_deepseek.DeepseekV3ForCausalLM"),
    "glm4_moe": Family("glm4moe", deepseek.describe_glm4_moe),
    "glm4_moe_lite": Family("deepseek2", deepseek.describe_v3),
    "lfm2": Family("lfm2", lfm2.describe_dense),
    "lfm2_moe": Family("lfm2moe", lfm2.describe_moe),
    "nemotron_h": Family(nemotron.architecture, nemotron.describe, "modeling_nemotron_h.NemotronHForCausalLM"),
    "gpt2": Family("gpt2", gpt2.describe),
}
"""The language model of a family that also takes pictures may be saved alone, with `_text` after that name."""
