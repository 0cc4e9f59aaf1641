"""Threads and signals."""

import sys

from support.processes import ROOT, run, script


def test_recordings_start_and_stop_while_other_threads_train(tmp_path):
    result = run([sys.executable, ROOT / "tests" / "recorder" / "stress.py", 3], tmp_path)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def test_our_python_loses_no_signal_and_meets_no_recursion_limit(tmp_path):
    source = """
        import signal, sys, torch, torch_vprof

        def alarm(*_):
            raise TimeoutError  # an OSError, as our own code catches

        def wait_for_alarm():  # a function, since Python 3.13.0 lets a signal in a loop escape its `try`
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                pass
            for _ in range(100_000):
                pass

        def descend(depth):
            return descend(depth - 1) if depth else torch.ones(2, requires_grad=True).exp()

        signal.signal(signal.SIGALRM, alarm)
        sys.addaudithook(lambda *_: None)
        x = torch.ones(2, requires_grad=True)
        with torch_vprof.record():
            for trial in range(300):
                # New code at each trial, so that most of the time is spent describing it.
                steps = [compile("x.exp()", f"<{trial} {number}>", "exec") for number in range(20)]
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + trial))
                    for step in steps:
                        exec(step)
                    wait_for_alarm()
                    sys.exit("a signal was lost")
                except TimeoutError:
                    pass
            sys.setrecursionlimit(60)
            descend(54)
            assert sys.getrecursionlimit() == 60
            sys.setrecursionlimit(1000)
    """
    result = run([sys.executable, script(tmp_path, source)], tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_collector_stays_as_another_thread_sets_it_while_our_python_runs(tmp_path):
    source = """
        import gc, sys, threading, torch, torch_vprof

        def act_as_another_thread(event, _):
            if event == "open" and threading.get_ident() != threading.main_thread().ident:
                seen.append(gc.isenabled())
                gc.disable()

        seen, before = [], gc.get_threshold()
        with torch_vprof.record():
            sys.addaudithook(act_as_another_thread)
            torch.ones(1, requires_grad=True).exp()
        assert seen[0] and not gc.isenabled() and gc.get_threshold() == before
    """
    result = run([sys.executable, script(tmp_path, source)], tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
