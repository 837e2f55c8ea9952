"""Names all the extras that a run lacks in one message, before anything is downloaded."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from taskzoo.errors import UserError, install_advice

MODULES = {"diffusers": "diffusers", "transformers": "transformers", "hub": "huggingface_hub"}


def check_extras(args: Mapping[str, Any]) -> None:
    """`args` are the task's."""
    needs: dict[str, str] = {}
    sources = []
    if args.get("autoencoder"):
        needs["diffusers"] = "task.autoencoder"
        sources.append(args["autoencoder"])
    if (args.get("losses") or {}).get("repa"):
        needs["transformers"] = "task.losses.repa"
        sources.append(args.get("repa_encoder") or args.get("dinov2_root"))
    if args.get("condition") == "text":
        needs["transformers"] = "task.condition=text"
        sources.append(args.get("text_encoder"))
    if any(not source or str(source).startswith("hf:") for source in sources):
        needs["hub"] = "a download from Hugging Face"
    if all(find_spec(MODULES[extra]) for extra in needs):
        return
    if "transformers" in needs:  # these take a transformer, which is `dit` unless the user has their own
        needs.setdefault("diffusers", "model=dit")
    missing = sorted(extra for extra in needs if not find_spec(MODULES[extra]))
    causes = ", ".join(f"'{extra}' for {needs[extra]}" for extra in missing)
    raise UserError(f"This run lacks the extra(s) {causes}. {install_advice(','.join(missing))}")
