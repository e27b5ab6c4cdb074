"""This module reports how long a generation took, in the shape of llama-server's `timings`."""

from ntx_gds.protocol.request import Json
from ntx_gds.sampling.request import GenerationRequest

_MS_PER_S = 1000


def timings(generation: GenerationRequest) -> Json:
    """Returns the counts and times of the prompt and of the answer so far.

    The prompt's last pass gives the first token, so the answer's rate is that of the later ones.
    """
    clock = generation.clock
    new_tokens = generation.prompt_tokens - generation.cached_tokens
    return {
        "cache_n": generation.cached_tokens,
        "prompt_n": new_tokens,
        **_rates("prompt", new_tokens, clock.prefill_s),
        "predicted_n": len(generation.output_ids),
        **_rates("predicted", clock.decode_steps, clock.decode_s),
    }


def _rates(phase: str, num_tokens: int, seconds: float) -> Json:
    milliseconds = seconds * _MS_PER_S
    return {
        f"{phase}_ms": round(milliseconds, 3),
        f"{phase}_per_token_ms": round(milliseconds / num_tokens, 3) if num_tokens else 0.0,
        f"{phase}_per_second": round(num_tokens / seconds, 3) if seconds else 0.0,
    }
