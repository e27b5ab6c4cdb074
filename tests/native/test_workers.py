"""Posts jobs as the GPU does, and compares the workers' bits with those of a single thread.

drivers/workers.c tests workers that are descheduled.
"""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.activation import GEGLU, GPT_OSS_SWIGLU, SWIGLU, Activation, GateFunction
from ntx_gds.io.host_memory import host_array
from ntx_gds.native.library import load_library, supported_instruction_sets
from ntx_gds.native.mailbox import MAX_JOB_PAIRS, MAX_JOB_ROWS, RESULT_BUFFERS, mailbox_bytes
from ntx_gds.native.matvec import Matvec
from ntx_gds.native.rate import measure_gb_s
from ntx_gds.native.workers import MAX_JOB_COLUMNS, MailboxWorkers
from tests.support.poster import Matrix, Pair, Poster, wait_until

INPUT_FLOATS = 1 << 17
RESULT_FLOATS = 1 << 17
UNWRITTEN = np.float32(-12345)
ROOT = Path(__file__).parents[2]

earlier_threads = set()


def cpus_for(num_threads):
    """Threads share CPUs where there are too few."""
    allowed = sorted(os.sched_getaffinity(0))
    return [allowed[i % len(allowed)] for i in range(num_threads)]


@pytest.fixture(autouse=True)
def ignore_other_tests_threads():
    earlier_threads.clear()
    earlier_threads.update(os.listdir("/proc/self/task"))


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def poster(request):
    with Poster(INPUT_FLOATS, RESULT_FLOATS, cpus_for(request.param)) as poster:
        yield poster


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dots(matrix, x):
    matvec = Matvec(load_library())
    return matvec.dot_rows(matrix.data, matvec.quantize(matrix.type, x[None]))[0]


def fma(a, b, c):
    return (a.astype(np.float64) * b + np.float32(c)).astype(np.float32)


def swish(value, slope):
    """Rounds each step as cores/arithmetic.h does."""
    exponent = np.clip(np.float32(slope) * np.float32(-1.4426950408889634) * value, -126, 126)
    whole = np.rint(exponent)
    power = np.full_like(value, 0.00015370705)
    for coefficient in (0.0013399848, 0.009618374, 0.05550329, 0.24022648, 0.6931472, 1):
        power = fma(power, exponent - whole, coefficient)
    return value / (1 + np.ldexp(power, whole.astype(np.int32)))


def activate(gate, up, activation):
    function, limit = activation
    if limit:
        gate = np.minimum(gate, limit)
        up = np.clip(up, -limit, limit)
    if function is GateFunction.GEGLU:
        return (
            swish(gate, fma(gate * gate, np.float32(0.0713548162726009), 1.5957691216057308)) * up
        )
    if function is GateFunction.GPT_OSS:
        return swish(gate, 1.702) * (up + 1)
    return swish(gate, 1) * up


def assert_same_bits(actual, expected):
    assert expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def assert_results(poster, results, expected):
    """With one worker, it also checks that nothing else was written. With more, a late one may
    write for an earlier job up to the moment at which this job takes the buffer."""
    is_checked = (expected != UNWRITTEN) | (len(poster.cpus) == 1)
    assert_same_bits(results[is_checked], expected[is_checked])


def random_floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def check_matrices(poster, matrices, rng):
    present = [matrix for matrix in matrices if matrix]
    x = random_floats(rng, present[0].columns)
    poster.buffers[:] = UNWRITTEN
    poster.write_matrices(matrices, x)
    poster.post()

    expected = np.full(RESULT_FLOATS, UNWRITTEN)
    all_dots = np.concatenate([dots(matrix, x) for matrix in present])
    expected[: len(all_dots)] = all_dots
    assert_results(poster, poster.results(), expected)


def random_pairs(rng, types, n_embd, n_ff, num_tokens, pairs_per_expert):
    shapes = [(n_ff, n_embd), (n_ff, n_embd), (n_embd, n_ff)]
    pairs = []
    for count in pairs_per_expert:
        expert = tuple(
            Matrix.random(weight_type, *shape, rng)
            for weight_type, shape in zip(types, shapes, strict=True)
        )
        for token in rng.choice(num_tokens, count, replace=False):
            pairs.append(Pair(expert, token, tuple(rng.uniform(0.5, 2, 2).astype(np.float32))))
    return pairs


def check_experts(poster, pairs, rng, has_biases=False, first_down_row=0, activation=SWIGLU):
    n_ff = pairs[0].expert[0].rows
    n_embd = pairs[0].expert[0].columns
    x = random_floats(rng, 1 + max(pair.token for pair in pairs), n_embd)
    biases = random_floats(rng, len(pairs), 2, n_ff) if has_biases else None
    poster.buffers[:] = UNWRITTEN
    poster.write_experts(pairs, x, biases, first_down_row, activation)
    poster.post()
    results = poster.results()
    assert poster.mailbox.gated == poster.mailbox.done

    expected = np.full(RESULT_FLOATS, UNWRITTEN)
    hidden = expected[: len(pairs) * n_ff].reshape(len(pairs), n_ff)
    down_dots = expected[hidden.size :][: len(pairs) * n_embd].reshape(len(pairs), n_embd)
    for i, ((gate, up, down), token, scales) in enumerate(pairs):
        gate_bias, up_bias = biases[i] if has_biases else (0, 0)
        gate_values = scales[0] * dots(gate, x[token]) + gate_bias
        up_values = scales[1] * dots(up, x[token]) + up_bias
        hidden[i] = activate(gate_values, up_values, activation)
        down_dots[i, first_down_row:] = dots(down, hidden[i])[first_down_row:]
    assert_results(poster, results, expected)


@pytest.mark.parametrize(
    ("columns", "shapes"),
    [
        (256, [(Type.Q4_K, 1)]),
        (96, [(Type.Q8_0, 3), (Type.F16, 2), (Type.Q8_0, 4)]),
        (1024, [(Type.Q4_K, 701), (Type.IQ3_XXS, 130), (Type.Q6_K, 299)]),
        (512, [None, (Type.MXFP4, 77), None]),
        (32, [(Type.Q4_0, 60001), None, (Type.F32, 5000)]),
        (MAX_JOB_COLUMNS, [(Type.F32, 3), (Type.Q4_K, 21), (Type.BF16, 2)]),
    ],
)
def test_matrices(poster, rng, columns, shapes):
    matrices = [shape and Matrix.random(*shape, columns, rng) for shape in shapes]
    for _ in range(2):
        check_matrices(poster, matrices, rng)


@pytest.mark.parametrize("activation", [SWIGLU, GEGLU, GPT_OSS_SWIGLU, Activation(limit=0.5)])
@pytest.mark.parametrize("has_biases", [False, True])
def test_experts(poster, rng, has_biases, activation):
    types = (Type.Q4_K, Type.IQ2_XS, Type.Q8_0)
    pairs = random_pairs(rng, types, 512, 288, MAX_JOB_ROWS, [1, MAX_JOB_ROWS, 3, 1])
    check_experts(poster, pairs, rng, has_biases=has_biases, activation=activation)


def test_the_gpu_may_borrow_any_number_of_down_rows(poster, rng):
    n_embd = 64
    pairs = random_pairs(rng, [Type.MXFP4] * 3, n_embd, 96, 2, [2, 1])
    for first_down_row in (0, 1, 2, 31, 32, 57, n_embd - 2, n_embd - 1, n_embd):
        check_experts(poster, pairs, rng, first_down_row=first_down_row)


@pytest.mark.parametrize("pairs_per_expert", [1, MAX_JOB_ROWS])
def test_the_most_pairs(poster, rng, pairs_per_expert):
    counts = [pairs_per_expert] * (MAX_JOB_PAIRS // pairs_per_expert)
    pairs = random_pairs(rng, [Type.Q5_0] * 3, 64, 32, MAX_JOB_ROWS, counts)
    check_experts(poster, pairs, rng, has_biases=True, first_down_row=5)


@pytest.mark.parametrize("instruction_set", supported_instruction_sets())
def test_every_instruction_set_gives_the_same_bits(instruction_set, rng):
    pairs = random_pairs(rng, (Type.Q4_K, Type.Q4_K, Type.Q6_K), 256, 256, 3, [1, 3])
    with Poster(INPUT_FLOATS, RESULT_FLOATS, cpus_for(2), instruction_set) as poster:
        check_experts(poster, pairs, rng)
        check_experts(poster, pairs, rng, has_biases=True, activation=GPT_OSS_SWIGLU)


def test_jobs_go_on_after_withdrawals_and_skipped_numbers(poster, rng):
    large = Matrix.random(Type.Q8_0, 8000, 512, rng)
    pairs = random_pairs(rng, [Type.Q4_0] * 3, 128, 64, 2, [2, 1])
    for skipped in [0, 0, 1, RESULT_BUFFERS, 1 << 32, 1 << 40]:
        poster.write_matrices([large] * 3, random_floats(rng, large.columns))
        poster.post()
        os.sched_yield()
        poster.withdraw()
        poster.number += skipped
        check_experts(poster, pairs, rng)


@pytest.mark.parametrize(
    "fault", [{"type": 4}, {"type": -1}, {"columns": 48}, {"rows": RESULT_FLOATS + 1}]
)
def test_a_job_that_does_not_fit_is_left_to_the_gpu(rng, fault):
    matrix = Matrix.random(Type.Q8_0, 10, 64, rng)
    with Poster(INPUT_FLOATS, RESULT_FLOATS, cpus_for(2)) as poster:
        poster.write_matrices([matrix], random_floats(rng, 64))
        for field, value in fault.items():
            setattr(poster.mailbox.job.matrices[0], field, value)
        poster.post()
        poster.end_pass()
        wait_until(workers_sleep)
        assert poster.mailbox.done == 0

        poster.withdraw()
        check_matrices(poster, [matrix], rng)


def test_counters_take_each_weight_once(poster, rng):
    assert poster.workers.counters() == (0, 0, {}, {})
    pairs = random_pairs(rng, (Type.Q4_K, Type.Q5_K, Type.Q8_0), 256, 64, 4, [4, 1])
    check_experts(poster, pairs, rng, first_down_row=56)
    matrix = Matrix.random(Type.Q4_K, 999, 256, rng)
    check_matrices(poster, [matrix], rng)
    poster.workers.close()

    gate, up, down = pairs[0].expert
    counters = poster.workers.counters()
    assert counters.nbytes == {
        Type.Q4_K: 2 * gate.data.nbytes + matrix.data.nbytes,
        Type.Q5_K: 2 * up.data.nbytes,
        Type.Q8_0: 2 * down.data[56:].nbytes,
    }
    assert counters.jobs == 2
    assert counters.job_s > 0
    assert counters.busy_s.keys() == counters.nbytes.keys()
    assert min(counters.busy_s.values()) > 0


def worker_threads():
    """Returns the /proc status of each worker of this test, by its thread id."""
    threads = {}
    for path in Path("/proc/self/task").glob("*/status"):
        try:
            lines = path.read_text().splitlines()
        except OSError:
            continue  # The thread has just ended.
        status = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
        if status["Name"] == "ntx-worker" and path.parent.name not in earlier_threads:
            threads[int(path.parent.name)] = status
    return threads


def worker_states():
    return {status["State"][0] for status in worker_threads().values()}


def workers_sleep():
    return worker_states() == {"S"}


def test_workers_spin_only_during_passes(poster):
    wait_until(workers_sleep)
    for expected_passes in (2, 4):
        poster.workers.begin_pass()
        assert poster.workers.begin_pass() == expected_passes
        poster.mailbox.passes_ended = expected_passes - 1
        # One pass is still open, so the workers outlast their linger.
        start_s = time.process_time() - time.thread_time()
        wait_until(
            lambda start_s=start_s: time.process_time() - time.thread_time() > start_s + 0.05
        )
        wait_until(lambda: worker_states() == {"R"})

        poster.mailbox.passes_ended = expected_passes
        wait_until(workers_sleep)


def test_workers_are_pinned_yield_their_cpus_and_take_no_signals():
    cpus = cpus_for(2)
    callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    workers = MailboxWorkers(host_array(mailbox_bytes(1, 1)), 1, 1, cpus)
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == callers_mask

    threads = worker_threads()
    assert sorted(tuple(os.sched_getaffinity(thread)) for thread in threads) == [
        (cpu,) for cpu in sorted(cpus)
    ]
    for thread, status in threads.items():
        assert os.sched_getscheduler(thread) == os.SCHED_IDLE
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGWINCH):
            assert int(status["SigBlk"], 16) >> (number - 1) & 1

    workers.close()
    workers.close()
    wait_until(lambda: not worker_threads())


def test_workers_carry_on_where_pinning_is_refused(rng):
    absent_cpu = 100_000
    with Poster(INPUT_FLOATS, RESULT_FLOATS, [absent_cpu]) as poster:
        check_matrices(poster, [Matrix.random(Type.Q8_0, 10, 64, rng)], rng)


def test_workers_that_are_dropped_stop():
    workers = MailboxWorkers(host_array(mailbox_bytes(1, 1)), 1, 1, cpus_for(2), yield_cpus=False)
    workers.begin_pass()
    del workers
    wait_until(lambda: not worker_threads())


def test_unsuitable_memory_is_refused():
    memory = host_array(mailbox_bytes(64, 64) + 8)
    with pytest.raises(ValueError, match="too small"):
        MailboxWorkers(memory, 64, 128, cpus_for(1))
    with pytest.raises(ValueError, match="page-aligned"):
        MailboxWorkers(memory[8:], 64, 64, cpus_for(1))


PROGRAM_START = """
import os, resource, signal, sys
import numpy as np
from ntx_gds.errors import NtxError
from tests.support.poster import Matrix, Poster, Type
cpus = [min(os.sched_getaffinity(0))] * 2
matrix = Matrix.random(Type.Q8_0, 20000, 256, np.random.default_rng(0))

def start():
    poster = Poster(256, 60000, cpus)
    poster.write_matrices([matrix] * 3, np.ones(256, np.float32))
    poster.post()
    return poster
"""


def start_program(body):
    command = [sys.executable, "-Wignore", "-c", PROGRAM_START + textwrap.dedent(body)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_prints(program, expected):
    output, _ = program.communicate()
    assert (output, program.returncode) == (expected, 0)


def test_a_process_may_fork_and_exit_in_the_middle_of_a_job():
    program = start_program("""
        poster = start()
        for closes in (False, True):
            if os.fork() == 0:
                if closes:
                    poster.workers.close()
                sys.exit(3)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        poster.results()
        poster.post()
    """)
    assert_prints(program, "3\n3\n")


def test_a_stop_in_the_middle_of_a_job_loses_nothing():
    program = start_program("""
        poster = start()
        expected = poster.results()
        poster.post()
        os.kill(os.getpid(), signal.SIGSTOP)
        print(np.array_equal(poster.results(), expected))
    """)
    assert os.WIFSTOPPED(os.waitpid(program.pid, os.WUNTRACED)[1])
    program.send_signal(signal.SIGCONT)
    assert_prints(program, "True\n")


def test_threads_that_cannot_start_are_an_error_and_leave_none_behind():
    program = start_program("""
        from tests.support.poster import wait_until
        def count_threads():
            return len(os.listdir("/proc/self/task"))

        start().workers.close()
        num_threads = count_threads()
        used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        # The first limit leaves room for the pool, but not for all stacks.
        for spare_mib in (620, 20):
            limit = used_bytes + (spare_mib << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            try:
                Poster(256, 256, cpus * 32)
            except NtxError as error:
                print("Cannot start 64 threads" in str(error) and "--threads" in str(error))
            wait_until(lambda: count_threads() <= num_threads)
    """)
    assert_prints(program, "True\nTrue\n")


@pytest.mark.parametrize("weight_type", [Type.Q4_K, Type.MXFP4])
def test_the_rate_is_measured_on_the_given_memory_without_changing_it(weight_type):
    memory = np.full(1 << 20, 0x3C, np.uint8)
    rate = measure_gb_s(cpus_for(2), weight_type, memory, seconds=0.005)
    assert 0 < rate < float("inf")
    assert (memory == 0x3C).all()
    wait_until(lambda: not worker_threads())


@pytest.mark.slow
def test_the_rate_needs_no_memory_and_is_zero_without_cpus():
    assert measure_gb_s(cpus_for(1), Type.Q8_0, seconds=0) > 0
    assert measure_gb_s([], Type.Q8_0) == 0
