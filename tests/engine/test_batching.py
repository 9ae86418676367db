"""Continuous batching: its bookkeeping on a toy runner, and its answers on real ones."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkq
from tiny_models import VOCABULARY, oracle_logits, write_llama
from toy_backend import continuation, scramble, toy_engine
from vkq.backends import open_backend
from vkq.backends.base import NOT_FINITE, Sampling
from vkq.backends.numpy.sampler import sample
from vkq.engine import Engine, pages, rings, scheduler, slots, states
from vkq.errors import DeviceError, ModelError
from vkq.models import build_graph, open_checkpoint

IDS = np.random.default_rng(0).integers(3, VOCABULARY, 300).tolist()
NEAR_TIE = 0.02


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def add(engine, prompt, count, sampling=Sampling(), **options):  # noqa: B008
    request = engine.request(prompt, sampling, count, **options)
    engine.scheduler.add(request)
    return request


def finish(engine):
    while engine.step():
        pass


def often_copies(history, seed):
    return (
        history[-9] if len(history) > 9 and scramble(history, seed) % 16 else scramble(history, 1)
    )


PROMPTS = st.builds(
    lambda shared, own, length: IDS[:shared] + [own] * length,
    st.sampled_from([0, 30, 64, 65, 130, 200]),
    st.integers(0, 2),
    st.integers(1, 70),
)
ACTIONS = st.one_of(
    st.tuples(st.just("start"), PROMPTS, st.integers(0, 90)),
    st.tuples(st.sampled_from(["read", "continue"]), st.integers(0, 9), st.integers(1, 40)),
    st.tuples(st.sampled_from(["drop", "logits", "reset"]), st.integers(0, 9), st.just(0)),
)


@pytest.mark.parametrize("kind", [{}, {"recurrent": True}, {"window": 64}], ids=str)
@settings(max_examples=100)
@given(st.integers(1, 4), st.sampled_from([2, 64]), st.lists(ACTIONS, min_size=8, max_size=30))
def test_each_request_gets_its_own_tokens_whatever_else_happens(kind, sequences, heads, actions):
    engine = toy_engine(sequences, often_copies, context=300, heads=heads, **kind)
    calls = []

    def start(prompt, count):
        seed = len(calls)
        request = engine.request(prompt, Sampling(seed=seed), count, speculate=True)
        wanted = continuation(often_copies, prompt, seed, min(count, 300 - len(prompt)))
        calls.append((engine.stream(request), iter(wanted), request))

    def read(call, count=None):
        got, wanted = (list(itertools.islice(tokens, count)) for tokens in call[:2])
        assert got == wanted

    for action, which, count in actions:
        if action == "start":
            start(which, count)
            read(calls[-1], 1)
        elif action == "logits":
            engine.logits(IDS[which : which + 100])
        elif action == "reset":
            engine.reset()
        elif calls and action == "read":
            read(calls[which % len(calls)], count)
        elif calls and action == "continue":
            start([*calls[which % len(calls)][2].tokens, 5, 6][:299], count)
        elif calls:
            calls.pop(which % len(calls))[0].close()
    for call in calls:
        read(call)
    engine.close()


@pytest.mark.parametrize("kind", [{}, {"recurrent": True}, {"window": 32, "max_rows": 32}], ids=str)
def test_ctrl_c_at_any_line_spoils_no_request(kind):
    files = {module.__file__ for module in (scheduler, pages, rings, slots, states)}
    prompts = [IDS[:82], IDS[:66] + IDS[:20], IDS[9:12]]
    wanted = [continuation(scramble, prompt, 0, 3) for prompt in prompts]
    for lines in itertools.count(1, 3 if "window" in kind else 1):  # its steps are shorter
        engine, seen = toy_engine(2, **kind), itertools.count(1)
        requests = [add(engine, prompt, 3) for prompt in prompts]

        def trace(frame, event, argument, seen=seen, lines=lines):
            if event == "line" and next(seen) == lines:
                raise KeyboardInterrupt
            counted = frame.f_code.co_filename in files and frame.f_code.co_name[0] != "<"
            return trace if counted and frame.f_code.co_name != "step" else None

        previous = sys.gettrace()
        sys.settrace(trace)
        with suppress(KeyboardInterrupt):
            finish(engine)
        sys.settrace(previous)
        finish(engine)
        assert [r.tokens[len(p) :] for r, p in zip(requests, prompts, strict=True)] == wanted
        if next(seen) <= lines:
            break
    assert lines > 300


def test_a_real_signal_never_leaves_other_threads_waiting():
    engine, finished = toy_engine(2, lambda history, seed: 7), threading.Event()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # its callbacks would swallow a signal
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 1e-3, 500):
            tokens = engine.generate([1], Sampling(), 60)
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                list(tokens)
                signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, previous)
        gc.enable()

    def other():
        if list(engine.generate([2], Sampling(), 3)) == [7] * 3:
            finished.set()

    threading.Thread(target=other, daemon=True).start()
    assert finished.wait(30)


def test_steady_decoding_stays_inside_the_runner():
    engine = toy_engine(16)
    assert len(list(engine.generate(IDS[:10], Sampling(), 200))) == 200
    assert (engine.runner.restarts, len(engine.runner.steps)) == (1, 200)
    engine = toy_engine(16, max_rows=1024)
    for n in range(16):
        add(engine, IDS[n : n + 10], 200)
    finish(engine)
    assert engine.runner.restarts == 16 + 1
    assert [len(step.tokens) for step in engine.runner.steps] == [10] * 16 + [16] * 199


def test_a_long_prompt_goes_in_chunks_between_decode_steps():
    engine = toy_engine(2)
    talking = add(engine, IDS[:5], 100)
    engine.step()
    joining, made = add(engine, IDS[1:201], 5), []
    while len(joining.tokens) == 200:
        engine.step()
        made.append(len(talking.tokens))
    chunks = [step for step in engine.runner.steps if step.sequences[0] == 1]
    assert [len(step.tokens) for step in chunks] == [32] * 6 + [8]
    assert all(set(step.sequences) == {1} for step in chunks)
    assert made[-1] - 6 >= 6


def test_requests_that_come_together_compute_their_common_prefix_once():
    engine = toy_engine(4)
    requests = [add(engine, [*IDS[:140], n], 30) for n in range(4)]
    finish(engine)
    assert [request.cached for request in requests] == [0, 128, 128, 128]


def test_a_forgotten_generator_costs_a_few_steps_and_then_its_slot():
    engine = toy_engine(1)
    forgotten = engine.generate(IDS[:5], Sampling(), 300)
    first = next(forgotten)
    assert len(list(engine.generate(IDS[7:9], Sampling(), 10))) == 10
    assert len(engine.runner.steps) < 30
    assert [first, *forgotten] == continuation(scramble, IDS[:5], 0, 300)


def test_logits_that_are_not_finite_fail_only_their_own_request():
    def rule(history, seed):
        return NOT_FINITE if seed == 1 and len(history) == 74 else scramble(history, seed)

    engine = toy_engine(2, rule)
    sound, spoiled = (add(engine, IDS[n : n + 70], 20, Sampling(seed=n)) for n in (0, 1))
    finish(engine)
    assert (sound.tokens[70:], sound.error) == (continuation(scramble, IDS[:70], 0, 20), None)
    assert len(spoiled.tokens) == 74 and isinstance(spoiled.error, ModelError)
    again = add(engine, IDS[1:71], 1)
    finish(engine)
    assert again.cached == 0


def test_a_lost_device_fails_running_and_waiting_requests_at_once():
    def rule(history, seed):
        if len(history) == 20:
            raise DeviceError("lost")
        return 1

    engine = toy_engine(2, rule)
    others = [add(engine, IDS[:10], 50) for _ in range(4)]
    with pytest.raises(DeviceError, match="lost"):
        list(engine.generate(IDS[:3], Sampling(), 5))
    assert all(request.done and isinstance(request.error, DeviceError) for request in others)


@pytest.mark.parametrize("sequences", [1, 3, 8])
def test_threads_get_their_own_tokens_and_share_steps(sequences):
    engine, together = toy_engine(sequences), threading.Barrier(8)

    def talk(n):
        got = []
        for token in engine.generate(IDS[n : n + 9], Sampling(seed=n), 150):
            got.append(token)
            if sequences == 8 or len(got) == 100:
                together.wait(30)
            if len(got) == 50 + n and sequences < 8:
                engine.logits(IDS[:20])
        return got

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(talk, range(8)))
    assert answers == [continuation(scramble, IDS[n : n + 9], n, 150) for n in range(8)]
    if sequences != 3:  # there it is up to the threads' timing whether all share a step
        assert sequences in {len(step.tokens) for step in engine.runner.steps}
    assert sequences < 8 or len(engine.runner.steps) < 2 * 150


def test_closing_ends_the_generations_of_other_threads():
    engine, started = toy_engine(2, context=100_000), threading.Barrier(5)

    def talk(n):
        tokens = engine.generate([n], Sampling(), 99_000)
        next(tokens)
        started.wait(30)
        list(tokens)

    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(talk, n) for n in range(4)]
        started.wait(30)
        engine.close()
        assert all("closed" in str(call.exception(30)) for call in calls)


@pytest.mark.parametrize("name", ["numpy", "vulkan"])
def test_a_batch_draws_what_transformers_logits_give_each_request_alone(name, folder, open_vulkan):
    """Ten sequences join and leave, share pages, and have settings of their own."""
    backend = open_vulkan("dot") if name == "vulkan" else open_backend(name)
    prompts = [IDS[:66] + IDS[100 + n : 110 + 2 * n] for n in range(11)]
    samplings = [Sampling(n % 2, repeat_penalty=1 + n % 3 / 4, seed=n) for n in range(11)]
    with closing(
        Engine(backend, build_graph(open_checkpoint(folder)), 128, sequences=10)
    ) as engine:
        requests = [
            add(engine, prompt, 12 if n else 8, sampling, logprobs=3 if n == 0 else None)
            for n, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True))
        ]
        finish(engine)
    assert [request.cached // 64 for request in requests] == [0] + [1] * 10
    noise = np.random.default_rng(0).uniform(-NEAR_TIE, NEAR_TIE, (20, VOCABULARY))
    for request, prompt in zip(requests, prompts, strict=True):
        logits, tokens = oracle_logits(folder, request.tokens), np.array(request.tokens)
        assert len(tokens) == request.end > len(prompt)
        for at in range(len(prompt), len(tokens)):
            near = (sample(logits[at - 1] + one, tokens[:at], request.sampling) for one in noise)
            assert tokens[at] in near
    logits = oracle_logits(folder, requests[0].tokens)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert len(requests[0].scores) == 8
    for at, score in requests[0].scores.items():
        assert score.logprob == pytest.approx(logprobs[at - 1, requests[0].tokens[at]], abs=0.02)
        best = np.sort(logprobs[at - 1])[:-4:-1]
        assert [logprob for _, logprob in score.likeliest] == pytest.approx(best, abs=0.02)


def test_a_models_generators_run_as_one_batch(folder, monkeypatch):
    prompts, options = ["the sky", "a system", "the user"], {"max_tokens": 30, "seed": 3}
    with vkq.load(folder, backend="numpy", parallel=3) as model:
        alone = ["".join(model.generate(prompt, **options)) for prompt in prompts]
        rows, forward = [], model._engine.runner.forward
        monkeypatch.setattr(
            model._engine.runner, "forward", lambda s: rows.append(len(s.tokens)) or forward(s)
        )
        streams = [model.generate(prompt, **options) for prompt in prompts]
        pieces = list(itertools.zip_longest(*streams, fillvalue=""))
    assert ["".join(column) for column in zip(*pieces, strict=True)] == alone
    assert rows.count(3) > 15 and len(rows) < 50


def test_exit_is_clean_with_live_generators(folder):
    code = (
        "import atexit, sys, threading, vkq\n"
        "atexit.register(lambda: thread.join())\n"  # runs after the model is closed
        "model = vkq.load(sys.argv[1], backend='numpy', parallel=2)\n"
        "def talk():\n"
        "    while True: list(model.generate('a'))\n"
        "thread = threading.Thread(target=talk, daemon=True)\n"
        "thread.start()\n"
        "streams = [model.generate(prompt, seed=1) for prompt in ('a', 'the', 'sky')]\n"
        "print(len([next(stream) for stream in streams]))"
    )
    done = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n", "")
