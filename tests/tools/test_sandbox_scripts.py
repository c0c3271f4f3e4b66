"""Code that works as a script works in the sandbox, whether its call starts warm or cold."""

import textwrap

import pytest

from tests.support.sandbox import needs_bubblewrap, tool
from tools.base import ToolResult

pytestmark = needs_bubblewrap


@pytest.fixture(params=[2048, 500], ids=["warm", "cold"])
def python(request):
    run = tool(memory_mb=request.param, timeout=60)
    return lambda code: run(textwrap.dedent(code))


def test_doctest_finds_and_reports_a_failure(python):
    result = python("""
        def double(n):
            '''
            >>> double(2)
            5
            '''
            return 2 * n
        import doctest
        doctest.testmod()
    """)
    assert "Expected:\n    5\nGot:\n    4" in result.text and result.text.endswith("(failed=1, attempted=1)")


@pytest.mark.parametrize(("total", "status", "verdict"), [(2, "ok", "\nOK"), (3, "error", "AssertionError: 2 != 3")])
def test_unittest_runs_the_tests_and_reports(python, total, status, verdict):
    result = python(f"""
        import unittest
        class Sums(unittest.TestCase):
            def test_sum(self):
                self.assertEqual(1 + 1, {total})
        unittest.main()
    """)
    assert result.status == status and "Ran 1 test" in result.text and verdict in result.text


def test_argparse_gets_no_arguments(python):
    code = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--n", default=3)
        parser.parse_args().n
    """
    assert python(code) == ToolResult("3")


def test_classes_pickle_and_have_their_source(python):
    code = """
        import dataclasses, inspect, pickle
        @dataclasses.dataclass
        class Point:
            x: "int"
        pickle.loads(pickle.dumps(Point(1))), "class Point" in inspect.getsource(Point)
    """
    assert python(code) == ToolResult("(Point(x=1), True)")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_pool_works(python, method):
    code = f"""
        import multiprocessing
        def square(n):
            return n * n
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool() as pool:
                print(pool.map(square, range(4)))
    """
    assert python(code) == ToolResult("[0, 1, 4, 9]")


def test_a_program_ends_as_a_script_does(python):
    code = """
        import atexit, threading
        atexit.register(print, "last")
        threading.Timer(0.05, print, ["thread"]).start()
    """
    assert python(code) == ToolResult("thread\nlast")
    assert python("print(1); exit('no good')") == ToolResult("1\nno good", "error")
    assert python("raise SystemExit(3)") == ToolResult("stopped with status 3", "error")
