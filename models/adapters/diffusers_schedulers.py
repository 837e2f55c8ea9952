"""Reads from a diffusers scheduler's config what its network was trained for."""

import math
from pathlib import Path
from typing import Any

from taskzoo.errors import UserError, import_extra
from taskzoo.io.text import read_json
from taskzoo.models.json_fields import Count, Fields, Number
from taskzoo.models.noise_schedules import MAX_BETA

#: What diffusers assumes where a file is silent.
DEFAULTS = {
    "beta_schedule": "linear",
    "clip_sample": True,
    "clip_sample_range": 1.0,
    "flow_shift": 1.0,
    "invert_sigmas": False,
    "prediction_type": "epsilon",
    "snr_shift_scale": 1.0,
    "timestep_type": "discrete",
}
SCHEDULES = {"linear": "linear", "scaled_linear": "scaled_linear", "squaredcos_cap_v2": "cosine"}
PREDICTIONS = {"epsilon": "noise", "v_prediction": "v", "sample": "image"}
#: With any of these, the betas are not those of the named schedule.
OTHER_BETAS = ("trained_betas", "rescale_betas_zero_snr")


def read_scheduler(file: Path) -> tuple[dict[str, Any], float]:
    """Return the task's arguments, and the scheduler's times over those that the task gives a model."""
    stated = read_json(file)
    fields = Fields(stated, file, DEFAULTS)
    fields.choice("invert_sigmas", False)
    fields.choice("snr_shift_scale", 1)
    kind = str(stated.get("_class_name"))
    timesteps = fields.get("num_train_timesteps", Count)
    if kind.startswith("EDM"):
        fields.choice("prediction_type", "epsilon")
        return {"process": "edm", "sigma_data": fields.get("sigma_data", Number), "clip": False}, 1
    if kind.startswith("FlowMatch"):
        return {"process": "flow", "shift": fields.get("shift", Number), "clip": False}, timesteps / 1000
    if stated.get("use_flow_sigmas"):
        fields.choice("prediction_type", "flow_prediction")
        return {"process": "flow", "shift": fields.get("flow_shift", Number), "clip": False}, timesteps / 1000
    if not stated.keys() & {"beta_schedule", "beta_start"}:
        raise UserError(
            f"{file}: only DDPM, EDM and flow matching can be read, and {kind[:80]} is none of them."
        )
    prediction = list(PREDICTIONS.values())[fields.choice("prediction_type", *PREDICTIONS)]
    if prediction == "v":  # otherwise the network takes EDM's time
        fields.choice("timestep_type", "discrete")
    clips_at_one = fields.get("clip_sample", bool) and fields.get("clip_sample_range", Number) <= 1
    clip = clips_at_one or bool(stated.get("thresholding"))
    args = {"process": "ddpm", "timesteps": timesteps, "prediction": prediction, "clip": clip}
    return args | _schedule(fields, kind, timesteps), timesteps / 1000


def _schedule(fields: Fields, kind: str, timesteps: int) -> dict[str, Any]:
    name = SCHEDULES.get(fields.get("beta_schedule", str))
    if name is None or any(map(fields.values.get, OTHER_BETAS)):
        return {"schedule": _betas(fields, kind, timesteps)}
    if name == "cosine":
        return {"schedule": name}
    first = fields.get("beta_start", Number)
    last = fields.get("beta_end", Number)
    is_usual = math.isclose(first * timesteps, 0.1) and math.isclose(last * timesteps, 20)
    return {"schedule": name} | ({} if is_usual else {"beta_range": [first, last]})


def _betas(fields: Fields, kind: str, timesteps: int) -> list[float]:
    """Have the scheduler's own class work them out. The file only picks one of diffusers' schedulers by name."""
    diffusers = import_extra("diffusers", "diffusers", f"The schedule in {fields.file}")
    try:
        betas = getattr(diffusers.schedulers, kind).from_config(read_json(fields.file)).betas
    except Exception as error:  # the classes check little, and fail in any way
        raise UserError(f"{fields.file}: diffusers makes no schedule of it ({str(error)[:200]}).") from None
    if betas.shape != (timesteps,):
        raise UserError(f"{fields.file} has {betas.numel()} betas, but num_train_timesteps is {timesteps}.")
    # Samplers divide by the signal, which a schedule with zero terminal SNR ends without.
    return [min(beta, MAX_BETA) for beta in betas.tolist()]
