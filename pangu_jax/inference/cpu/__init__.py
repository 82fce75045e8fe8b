"""Matrix products and attention for a CPU, compiled by Numba and called from inside XLA's program.

At a few rows XLA reads weights at a fraction of the memory's speed, widens a whole int8 or 16-bit matrix
before it multiplies, and wakes its threads anew for each product. These kernels read each weight once, as
it is stored, and their threads stay awake through a step.
"""

from pangu_jax.inference.backend import Backend
from pangu_jax.kernels.cpu import decode_attention as attention
from pangu_jax.kernels.cpu import lanes, panels, team

# What is left to XLA is too little to share out, and its threads would take the team's cores.
ONE_THREAD = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}


def backend(head_size: int) -> Backend:
    """Padding rows cost these kernels nothing, but XLA's share of a step still grows with the bucket."""
    attend = attention.attend if head_size % lanes.WIDTH == 0 else Backend.attend
    return Backend(panels.Panels, attend, (1, 4, 8, 16, 64, 256), ONE_THREAD, team.wake)
