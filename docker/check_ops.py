"""Fails unless the installed DeepSpeed has both optimizers prebuilt and they load. It needs no GPU."""

import os

os.environ["DS_ACCELERATOR"] = "cuda"  # prebuilt ops count only under the back end that they were built for

import torch
from deepspeed.git_version_info import installed_ops
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam


def updated(optimizer_class: type[torch.optim.Optimizer], device: str) -> torch.Tensor:
    weights = torch.nn.Parameter(torch.linspace(-1, 1, 1001, device=device))
    optimizer = optimizer_class([weights], lr=0.1, weight_decay=0.01)  # type: ignore[call-arg]
    for _ in range(3):
        weights.grad = weights.detach().cos()
        optimizer.step()
    return weights.detach()


def main() -> None:
    if missing := [op for op in ("cpu_adam", "fused_adam") if not installed_ops.get(op)]:
        raise SystemExit(f"DeepSpeed was installed without {' and '.join(missing)}: build it with build_ops.py")

    torch.testing.assert_close(updated(DeepSpeedCPUAdam, "cpu"), updated(torch.optim.AdamW, "cpu"))
    print("cpu_adam is prebuilt, and agrees with torch's AdamW")

    if torch.cuda.is_available():
        torch.testing.assert_close(updated(FusedAdam, "cuda"), updated(torch.optim.AdamW, "cuda"))
        print("fused_adam is prebuilt, and agrees with torch's AdamW")
    else:
        from deepspeed.ops.op_builder import FusedAdamBuilder

        FusedAdamBuilder().load()
        print("fused_adam is prebuilt, and loads; there is no GPU to run it on")


if __name__ == "__main__":
    main()
