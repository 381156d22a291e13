"""The stages, the most telling first. Each one's docstring is its line of --help."""

import os
from collections.abc import Callable
from functools import partial

from ibpbench.backends.machine.hardware import processor_has_bfloat16
from ibpbench.suite.check.operations import operations
from scripts.gpu_check import correctness, measurements
from scripts.gpu_check.jobs import Job, Plan, Setup, ibpbench

# A cache would hide the time of compilation, and any choice that it makes by chance.
_UNCACHED = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # for jobs that share the cores


def check(setup: Setup) -> Plan:
    """`ibpbench check` for each backend and problem, and the GPU tests, side by side"""
    problems = dict.fromkeys(f"{operation.problem}: *" for operation in operations())
    flags = f"check --all --device {setup.device} --backend"
    jobs = [
        Job(f"{b} {part}", partial(ibpbench, flags, b, "--only", part), _ONE_THREAD)
        for part in setup.size(list(problems), tiny=["dense: IBP step"])
        for b in setup.backends
    ]
    return Plan([*jobs, Job("tests", partial(correctness.gpu_tests, setup))], together=True)


def sweep(setup: Setup) -> Plan:
    """the default sweep against the CPU's table, and a CNN that is trained and certified"""
    jobs = _for_each_backend(correctness.default_sweep, setup)
    return Plan(jobs + _for_each_backend(correctness.certified_cnn, setup), together=True)


def resume(setup: Setup) -> Plan:
    """a run that is killed and resumed ends at the weights of an unbroken one"""
    jobs = [
        Job(f"{b} {model}", partial(correctness.resumed_run, setup, b, model), _UNCACHED)
        for model in correctness.RESUMED_MODELS
        for b in setup.backends
    ]
    return Plan(jobs, together=True)


def speed(setup: Setup) -> Plan:
    """`ibpbench speed`: a step at width 80,000, the Gram matrix and the CNN"""
    flags = f"--device {setup.device} --rounds {setup.size(5, tiny=1)}"
    races = {"step": "80000", "gram": "2048 8192", "cnn": "256"}
    jobs = [
        Job(race, partial(ibpbench, f"speed {race} {flags} --width {setup.size(width, tiny='16')}"))
        for race, width in races.items()
    ]
    return Plan(jobs)


def cnn7_step(setup: Setup) -> Plan:
    """`ibpbench speed cnn7` at full width, beside auto_LiRPA if that can be imported"""
    size = setup.size("--width 256 --rounds 5", tiny="--width 4 --rounds 1")
    return Plan([Job("race", partial(ibpbench, f"speed cnn7 --device {setup.device} {size}"))])


def cnn7(setup: Setup) -> Plan:
    """the full CNN7 on MNIST by CTBench's IBP recipe, in bf16 and float32; repeat to resume"""
    kinds = setup.size(
        ["bf16", "float32"], tiny=["bf16" if processor_has_bfloat16() else "float32"]
    )
    return Plan([Job(kind, partial(measurements.cnn7, setup, kind)) for kind in kinds])


def paper(setup: Setup) -> Plan:
    """the paper's experiment at width 80,000, for every radius and three seeds"""
    return Plan(_for_each_backend(measurements.paper, setup), together=True)


def asv(setup: Setup) -> Plan:
    """asv's convergence and steps, standard against IBP across widths; needs asv"""
    return Plan([Job("run", partial(measurements.asv, setup), _UNCACHED)])


def widest(setup: Setup) -> Plan:
    """the widest two-layer network that trains, by doubling"""
    return Plan(_for_each_backend(measurements.widest, setup), share=1 / len(setup.backends))


def variants(setup: Setup) -> Plan:
    """a profile of each backend's step, and its time under other settings"""
    timed, jobs = measurements.step_times, _for_each_backend(measurements.profile, setup)
    if "torch" in setup.backends:
        jobs.append(Job("torch kernels", partial(measurements.kernel_variants, setup)))
    if "jax" in setup.backends:
        # By default XLA records no loop as a CUDA graph, and so the host launches each step.
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer=+WHILE"
        jobs += [
            Job("jax in any order", partial(measurements.nondeterministic_jax, setup)),
            Job("jax with graphs", partial(timed, setup, "jax"), {"XLA_FLAGS": flags.strip()}),
        ]
    return Plan(jobs, share=0.4)


STAGES: dict[str, Callable[[Setup], Plan]] = {
    stage.__name__: stage
    for stage in (check, sweep, resume, speed, cnn7_step, cnn7, paper, asv, widest, variants)
}


def _for_each_backend(run: Callable[[Setup, str], None], setup: Setup) -> list[Job]:
    name = run.__name__.replace("_", " ")
    return [Job(f"{backend} {name}", partial(run, setup, backend)) for backend in setup.backends]
