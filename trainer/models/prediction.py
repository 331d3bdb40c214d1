"""What a UNet predicts, as single files and LoRAs state it. They have no scheduler to say so."""

from collections.abc import Container, Mapping
from typing import Any

from .model import Model

KEY = "modelspec.prediction_type"
COMFY_KEY = "modelspec.predict_key"


def of(scheduler: Mapping[str, Any]) -> str:
    return scheduler.get("prediction_type", "epsilon")


def stated(metadata: Mapping[str, str]) -> str | None:
    """In diffusers' words."""
    word = str(metadata.get(KEY) or metadata.get(COMFY_KEY) or "").lower()
    return {"v": "v_prediction", "eps": "epsilon"}.get(word, word) or None


def scheduler_changes(tensors: Container[str], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Empty tensors mark a UNet that was tuned for another objective. They win over a header, which merges inherit."""
    changes = {
        "prediction_type": "v_prediction" if "v_pred" in tensors else stated(metadata),
        "rescale_betas_zero_snr": "ztsnr" in tensors,
    }
    return {key: value for key, value in changes.items() if value}


def overruled(tensors: Container[str], metadata: Mapping[str, str], pipeline: Model) -> str | None:
    """What the pipeline predicts, if the header alone changes that."""
    usual = of(pipeline.config("scheduler"))
    is_decisive = pipeline.spec.objective == "diffusion" and "v_pred" not in tensors
    return usual if is_decisive and stated(metadata) not in (None, usual) else None


def formerly(stored: Mapping[str, Any], model: Model) -> str | None:
    """What a run with these stored settings was trained for, if that was before headers were read and differs."""
    is_old = bool(stored) and "prediction_type" not in stored
    return model.overruled_prediction if is_old else None


def as_metadata(model: Model) -> dict[str, str]:
    if model.spec.objective != "diffusion":
        return {}
    return {KEY: "v" if of(model.config("scheduler")) == "v_prediction" else "epsilon"}
