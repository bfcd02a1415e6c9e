import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from space import AsyncClient, FailedPrecondition, InvalidRequest, NotFound, RateLimited, ServiceUnavailable
from space.builds.stock.interpreter import limits
from space.model.template import START_PROCESS_ID
from tests.harness.waiting import eventually

# Its first test builds the template, which a busy host does many times more slowly.
pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 4], label='up'); plt.title('Rise');"
DRAW = "import random, numpy; print(random.random(), numpy.random.rand())"
TIMEOUTS_S = (1, 5, 25)
"""To try in turn, since on a busy host a cell may not have begun when the first runs out."""
# For each language: how to set a variable, and how to print it.
KEEPING = {
    "python": ("kept = 42", "print(kept)"),
    "bash": ("kept=42", "echo $kept"),
    "javascript": ("const kept = 42", "console.log(kept)"),
}


def ok(execution):
    assert execution.error is None, execution.error.traceback
    return execution


def events(reply):
    assert reply.status_code == 200, reply.text
    return [
        json.loads(line, parse_constant=pytest.fail) for line in reply.content.decode("ascii").splitlines()
    ]


def test_a_new_sandbox_is_warm_and_clean(create):
    with create() as fresh:
        first = ok(fresh.run_code("import sys; ['pandas' in sys.modules, 'plt' in dir()]"))
        assert (first.text, first.execution_count, first.stdout, first.stderr) == ("[True, False]", 1, "", "")
        fresh.files.write("mine.py", "answer = 42")
        assert ok(fresh.run_code("import mine, scipy, seaborn, sklearn; mine.answer")).text == "42"
        assert fresh.run_code("!whoami; pwd").stdout == "user\n/home/user\n"
        listening = fresh.run("ss -Hltn").check().stdout.splitlines()
        assert {line.split()[3].rpartition(":")[2] for line in listening} == {"999", "49999"}


@pytest.mark.parametrize(
    ("language", "code", "stdout", "stderr", "text"),
    [
        ("python", "import sys; print('é'); print('b', end='', file=sys.stderr); 6 * 7", "é\n", "b", "42"),
        ("python", "import os; os.write(1, b'raw \\xff'); 1;", "raw \ufffd", "", None),
        ("python", "n = 2\n!echo {n}; echo no >&2", "2\n", "no\n", None),
        ("python", "import asyncio; await asyncio.sleep(0, 5)", "", "", "5"),
        ("python", "import asyncio; asyncio.run(asyncio.sleep(0, 5))", "", "", "5"),
        ("python", "'a\\nb'", "", "", "a\nb"),
        ("python", "['a']", "", "", "['a']"),
        ("python", "%matplotlib inline", "", "", None),
        ("python", "%%bash\necho hi", "hi\n", "", None),
        (
            "python",
            "import os, warnings; warnings.simplefilter('ignore')\nos.fork() and os.wait()[1]",
            "",
            "",
            "0",
        ),
        ("python", "", "", "", None),
        ("bash", "echo a; cat; echo b >&2", "a\n", "b\n", None),
        ("bash", "echo a; break; echo b", "a\n", "", None),
        ("js", "console.log('a'); console.error('b'); [await Promise.resolve(1)]", "a\n", "b\n", "[ 1 ]"),
        ("js", "require('node:path').sep", "", "", "/"),
    ],
)
def test_output_and_value(sandbox, language, code, stdout, stderr, text):
    ran = ok(sandbox.run_code(code, language=language))
    assert (ran.stdout, ran.stderr, ran.text) == (stdout, stderr, text)


@pytest.mark.parametrize(
    ("language", "code", "name", "value", "in_traceback"),
    [
        ("python", "def f():\n    1 / 0\nf()", "ZeroDivisionError", "division by zero", "1 / 0"),
        ("python", "1 +", "SyntaxError", "invalid syntax", "1 +"),
        ("python", "input()", "EOFError", "EOF", "input()"),
        ("python", "import sys; sys.exit(3)", "SystemExit", "3", "SystemExit"),
        ("python", "exit()", "SystemExit", "", "SystemExit"),
        ("python", "%nothing", "UsageError", "%nothing", "%nothing"),
        ("python", "raise ExceptionGroup('all', [KeyError('one')])", "ExceptionGroup", "all", "KeyError"),
        ("bash", "(exit 3)", "ExitCode", "3", ""),
        ("bash", "if", "ExitCode", "2", ""),
        ("javascript", "function f() { null.x }; f()", "TypeError", "null", "at f"),
        ("javascript", "await Promise.reject(5)", "Error", "5", "5"),
    ],
)
def test_an_error_is_plain_text_and_keeps_the_state(sandbox, language, code, name, value, in_traceback):
    keep, show = KEEPING[language]
    ok(sandbox.run_code(keep, language=language))
    error = sandbox.run_code(code, language=language).error
    assert error.name == name
    assert value in error.value if value else not error.value
    assert in_traceback in error.traceback if in_traceback else not error.traceback
    assert "\x1b" not in error.traceback
    assert ok(sandbox.run_code(show, language=language)).stdout == "42\n"


@pytest.mark.parametrize("ending", ["", "plt.show()"])
def test_a_figure_is_a_picture_and_a_chart(sandbox, ending):
    [figure] = ok(sandbox.run_code(PLOT + ending)).results
    assert figure.png.startswith(b"\x89PNG")
    assert not figure.is_main_result
    assert (figure.chart["type"], figure.chart["title"]) == ("line", "Rise")
    assert figure.chart["elements"] == [{"label": "up", "points": [[1, 3], [2, 4]]}]
    assert sandbox.run_code("pass").results == []


def test_a_table_has_its_values(sandbox):
    code = "import pandas as pd; pd.DataFrame({'n': [1.5, None], 7: pd.to_datetime(['2020-01-02', None])})"
    [table] = ok(sandbox.run_code(code)).results
    assert table.data == {"n": [1.5, None], "7": ["2020-01-02T00:00:00", None]}
    assert table.is_main_result
    assert "<table" in table.html
    [large] = ok(sandbox.run_code(f"pd.DataFrame(range({limits.MAX_TABLE_VALUES + 1}))")).results
    assert large.html
    assert large.data is None


def test_each_form_of_display(sandbox):
    code = """
        from IPython.display import *
        import PIL.Image
        display(HTML('<b>'), Markdown('*a*'), SVG('<svg/>'), Latex('$x$'), JSON({'a': 1}))
        display({'application/pdf': b'%PDF', 'text/x-mine': 'mine'}, raw=True)
        PIL.Image.new('RGB', (2, 2)).show()
        {'a': [1, float('nan')]}
    """
    html, markdown, svg, latex, shown, raw, image, last = ok(sandbox.run_code(code)).results
    assert (html.html, markdown.markdown, svg.svg, latex.latex) == ("<b>", "*a*", "<svg/>", "$x$")
    assert (shown.json, raw.pdf, raw.extra) == ({"a": 1}, b"%PDF", {"text/x-mine": "mine"})
    assert (image.png[:4], image.jpeg[:2]) == (b"\x89PNG", b"\xff\xd8")
    assert (last.json, last.is_main_result, last.png) == ({"a": [1, None]}, True, None)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.environ['MINE'], os.getenv('ONCE', '-'), os.environ['LANG'])"),
        ("bash", "sh -c 'echo $MINE ${ONCE--} $LANG'"),
        ("javascript", "console.log(process.env.MINE, process.env.ONCE ?? '-', process.env.LANG)"),
    ],
)
def test_a_cells_variables_are_its_own(sandbox, language, code):
    env = {"MINE": "cell's", "ONCE": "$(x)", "LANG": "C"}
    assert sandbox.run_code(code, language=language, env=env).stdout == "cell's $(x) C\n"
    assert sandbox.run_code(code, language=language).stdout == "sandbox's - C.UTF-8\n"


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "print('so far', end='')\nwhile True: pass"),
        ("python", "import asyncio; print('so far', end=''); await asyncio.sleep(600); kept = 0"),
        ("python", "!printf 'so far'; sleep 600\nkept = 0"),
        ("bash", "printf 'so far'; sleep 600; kept=0"),
        ("bash", "printf 'so far'; f() { while :; do :; done; }; while :; do f; done; kept=0"),
        ("javascript", "process.stdout.write('so far'); for (;;);"),
        ("javascript", "process.stdout.write('so far'); await new Promise(() => {})"),
    ],
)
def test_a_timeout_interrupts_and_keeps_the_state(sandbox, language, code):
    keep, show = KEEPING[language]
    ok(sandbox.run_code(keep, language=language))
    for timeout in TIMEOUTS_S:
        if (ran := sandbox.run_code(code, language=language, timeout=timeout)).stdout:
            break
    assert (ran.error.name, ran.stdout) == ("TimeoutError", "so far")
    assert ok(sandbox.run_code(show, language=language)).stdout == "42\n"


def test_hanging_up_interrupts(sandbox):
    def leave(text):
        raise LookupError(text)

    with pytest.raises(LookupError, match="begun"):
        sandbox.run_code("import time; kept = 7; print('begun'); time.sleep(600)", on_stdout=leave)
    assert ok(sandbox.run_code("kept", timeout=60)).text == "7"


@pytest.mark.parametrize(
    ("code", "timeouts", "name", "why"),
    [
        ("import os; os._exit(3)", [None], "KernelDied", "exited with code 3"),
        ("hog = []\nwhile True: hog.append(b'x' * 2**24)", [None], "KernelDied", "memory"),
        (
            "import signal as s; s.signal(2, s.SIG_IGN); s.pause()",
            TIMEOUTS_S,
            "TimeoutError",
            "ignored an interrupt",
        ),
    ],
)
def test_a_lost_kernel_is_reported_and_replaced(sandbox, code, timeouts, name, why):
    context = sandbox.code_contexts.create()
    for timeout in timeouts:
        ran = sandbox.run_code(f"kept = 1; print('last words')\n{code}", context=context, timeout=timeout)
        if why in ran.error.value:
            break
    assert (ran.error.name, ran.stdout) == (name, "last words\n")
    assert why in ran.error.value
    after = ok(sandbox.run_code("'kept' in dir()", context=context))
    assert (after.text, after.execution_count, after.stderr) == ("False", 1, "")
    sandbox.code_contexts.delete(context)


def test_a_kernel_that_ended_between_cells_is_reported(sandbox):
    pid = sandbox.run_code("echo $$", language="bash").stdout.strip()
    sandbox.run(f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.05; done").check()
    assert "state is lost" in ok(sandbox.run_code("true", language="bash")).stderr


def test_cells_wait_their_turn_but_not_for_other_contexts(sandbox):
    waiting = (
        "import os, time; open('begun', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)\nturn = 1"
    )
    with ThreadPoolExecutor() as pool:
        first = pool.submit(sandbox.run_code, waiting)
        eventually(lambda: sandbox.files.exists("begun"), "the first cell")
        second = pool.submit(sandbox.run_code, "turn + 1")
        late = sandbox.run_code("never = 1", timeout=0.5)
        assert (late.error.name, late.execution_count) == ("TimeoutError", None)
        ok(sandbox.run_code("touch go", language="bash"))
        assert (ok(first.result()).text, ok(second.result()).text) == (None, "2")
    assert sandbox.run_code("never").error.name == "NameError"


def test_contexts(sandbox):
    contexts = sandbox.code_contexts
    made = contexts.create(cwd="project")
    assert (made.language, made.cwd) == ("python", "/home/user/project")
    assert contexts.list()[-1] == made
    assert ok(sandbox.run_code("import os; own = 1; os.getcwd()", context=made)).text == made.cwd
    assert sandbox.run_code("own").error.name == "NameError"
    assert ok(sandbox.run_code(PLOT, context=made)).results[0].chart
    contexts.restart(made)
    assert sandbox.run_code("own", context=made.id).error.name == "NameError"
    with pytest.raises(InvalidRequest, match="not both"):
        sandbox.run_code("1", context=made, language="bash")
    ended = sandbox.run_code("!echo; sleep 600", context=made, on_stdout=lambda _: contexts.delete(made))
    assert "removed" in ended.error.value
    for use in (contexts.restart, contexts.delete, lambda gone: sandbox.run_code("1", context=gone)):
        with pytest.raises(NotFound, match=made.id):
            use(made)
    before = contexts.list()
    with pytest.raises(InvalidRequest, match="'cobol' is not supported"):
        contexts.create("cobol")
    with pytest.raises(InvalidRequest, match="Permission denied"):
        contexts.create(cwd="/etc/mine")
    assert contexts.list() == before


def test_limits(sandbox, direct):
    made = [
        sandbox.code_contexts.create("bash")
        for _ in range(limits.MAX_CONTEXTS - len(direct.get("/contexts").json()))
    ]
    with pytest.raises(RateLimited, match="contexts"):
        sandbox.code_contexts.create("bash")
    for context in made:
        sandbox.code_contexts.delete(context)
    assert direct.post("/execute", json={"code": "#" * limits.MAX_BODY_BYTES}).status_code == 413
    assert ok(sandbox.run_code(f"len('{'x' * 500_000}')")).text == "500000"
    large = ok(sandbox.run_code(f"display({{'text/html': 'x' * {limits.MAX_LINE_BYTES}}}, raw=True); 1"))
    assert [result.text for result in large.results] == ["1"]
    assert "left out" in large.stderr


def test_a_slow_reader_loses_nothing_and_a_flood_is_cut(sandbox):
    sizes = []

    def slowly(text):
        time.sleep(0 if sizes else 1)
        sizes.append(len(text))

    ran = ok(sandbox.run_code("head -c 80M /dev/zero | tr '\\0' x", language="bash", on_stdout=slowly))
    assert sum(sizes) == 80 * limits.MIB
    assert ran.truncated
    assert 0 < len(ran.stdout) <= 64 * limits.MIB


def test_the_guests_own_protocol(direct):
    asked = {
        "code": "print('\\u2028'); [float('inf')]",
        "context_id": None,
        "language": None,
        "env_vars": None,
    }
    count, printed, result, _ = events(direct.post("/execute", json=asked))
    assert count["type"] == "number_of_executions"
    assert (printed["type"], printed["text"]) == ("stdout", "\u2028\n")
    assert abs(printed["timestamp"] / 1e9 - time.time()) < 600
    assert result == {"type": "result", "is_main_result": True, "text": "[inf]", "json": [None]}
    for bad in ([], {}, {"code": 1}, {"code": "", "env_vars": {"A=": ""}}, {"code": "", "timeout_s": "1"}):
        assert direct.post("/execute", json=bad).status_code == 400
    assert direct.get("/other").status_code == 404


def test_state_survives_suspend_and_fork_and_copies_draw_their_own_numbers(create):
    def distinct_draws(*sandboxes):
        return len({number for each in sandboxes for number in ok(each.run_code(DRAW)).stdout.split()})

    with create() as parent:
        with create() as other:
            assert distinct_draws(parent, other) == 4
        for language, (keep, _) in KEEPING.items():
            ok(parent.run_code(keep, language=language))
        with pytest.raises(ServiceUnavailable, match="suspended"):
            parent.run_code("!echo; sleep 600", on_stdout=lambda _: parent.suspend())
        parent.wake()
        with parent.fork()[0] as child:
            for language, (_, show) in KEEPING.items():
                shown = [ok(each.run_code(show, language=language, timeout=60)) for each in (parent, child)]
                assert [each.stdout for each in shown] == ["42\n"] * 2
            assert distinct_draws(parent, child) == 4
        ok(parent.run_code("random.seed(1); numpy.random.seed(1)"))
        with parent.fork()[0] as child:
            assert distinct_draws(parent, child) == 2


def test_an_interpreter_that_has_ended_comes_back_with_a_start_from_disk(create):
    with create() as fresh:
        fresh.process(START_PROCESS_ID).kill()
        with pytest.raises(FailedPrecondition, match="has ended"):
            fresh.run_code("1")
        fresh.suspend()
        fresh.start_from_disk()
        assert ok(fresh.run_code("1")).text == "1"


def test_asyncio(builder, sandbox):
    async def main():
        heard = asyncio.Queue()
        async with AsyncClient(builder.url, builder.api_key) as client:
            same = await client.connect(sandbox.id)
            context = await same.code_contexts.create("bash")
            assert context in await same.code_contexts.list()
            async with asyncio.TaskGroup() as tasks:
                cell = same.run_code("n=1; echo a >&2; sleep 600", context=context, on_stderr=heard.put)
                running = tasks.create_task(cell)
                assert await heard.get() == "a\n"
                running.cancel()
            assert (await same.run_code("echo $n", context=context, timeout=60)).stdout == "1\n"
            await same.code_contexts.restart(context)
            await same.code_contexts.delete(context)

    asyncio.run(main())
