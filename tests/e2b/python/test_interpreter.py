"""Started by tests/interpreter/test_e2b.py, whose server has the template."""

import base64
import threading

import e2b
import e2b_code_interpreter
import pytest

from sdk import styled

Interpreter = styled(e2b_code_interpreter, "Sandbox")


@pytest.fixture(scope="module")
def sandbox():
    with Interpreter.create(timeout=900, envs={"SHADOWED": "sandbox"}) as created:
        yield created


def test_state_lasts_from_call_to_call(sandbox):
    first = sandbox.run_code("kept = 6")
    second = sandbox.run_code("kept * 7")
    assert (first.results, first.error, second.text) == ([], None, "42")
    assert second.execution_count == first.execution_count + 1


def test_output_is_called_back_and_kept(sandbox):
    out, err, results = [], [], []
    code = "import sys; print('é\\u2028\\n'); print('warned', file=sys.stderr); 1"
    ran = sandbox.run_code(code, on_stdout=out.append, on_stderr=err.append, on_result=results.append)
    assert ("".join(ran.logs.stdout), "".join(ran.logs.stderr)) == ("é\u2028\n\n", "warned\n")
    assert [message.line for message in out + err] == ran.logs.stdout + ran.logs.stderr
    assert results == ran.results


def test_an_error_is_part_of_the_result(sandbox):
    errors = []
    ran = sandbox.run_code("print('before'); 1 / 0", on_error=errors.append)
    assert (ran.error.name, ran.error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in ran.error.traceback
    assert ("".join(ran.logs.stdout), errors) == ("before\n", [ran.error])


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.environ['SHADOWED'], os.getenv('OWN', '-'))"),
        ("bash", "echo $SHADOWED ${OWN--}"),
        ("javascript", "console.log(process.env.SHADOWED, process.env.OWN ?? '-')"),
    ],
)
def test_a_calls_variables_override_the_sandboxs_for_that_call(sandbox, language, code):
    def printed(**options):
        return "".join(sandbox.run_code(code, language=language, **options).logs.stdout)

    assert printed(envs={"SHADOWED": "call", "OWN": "é"}) == "call é\n"
    assert printed() == "sandbox -\n"


def test_a_table_from_an_uploaded_file(sandbox):
    sandbox.files.write("table.csv", "n,word\n1,a\n2,b\n")
    [table] = sandbox.run_code("import pandas; pandas.read_csv('table.csv')").results
    assert table.data == {"n": [1, 2], "word": ["a", "b"]}
    assert "<table" in table.html


@pytest.mark.parametrize(
    ("draw", "kind", "elements"),
    [
        ("plt.plot([1, 2], [3, 4], label='up')", "line", 1),
        ("plt.scatter([1, 2], [3, 4])", "scatter", 1),
        ("plt.bar(['a', 'b'], [3, 4])", "bar", 2),
        ("plt.pie([1, 3], labels=['a', 'b'])", "pie", 2),
        ("plt.boxplot([[1, 2, 3], [2, 3, 9]], patch_artist=True)", "box_and_whisker", 2),
        ("plt.subplot(121).plot([1, 2]); plt.subplot(122).plot([2, 1])", "superchart", 2),
    ],
)
def test_a_figure_is_a_picture_and_a_chart(sandbox, draw, kind, elements):
    [figure] = sandbox.run_code(f"import matplotlib.pyplot as plt; {draw}; plt.show()").results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.chart.type.value, len(figure.chart.elements)) == (kind, elements)


def test_other_rich_results(sandbox):
    code = "from IPython.display import *; display(HTML('<b>'), Markdown('*a*'), SVG('<svg/>')); {'a': 1}"
    html, markdown, svg, main = sandbox.run_code(code).results
    assert (html.html, markdown.markdown, svg.svg, main.json) == ("<b>", "*a*", "<svg/>", {"a": 1})
    assert [result.is_main_result for result in (html, main)] == [False, True]


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert context in sandbox.list_code_contexts()
    assert "/tmp" in sandbox.run_code("import os; own = 1; os.getcwd()", context=context).text
    assert sandbox.run_code("own", context=context).text == "1"
    assert sandbox.run_code("own").error.name == "NameError"

    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"

    sandbox.remove_code_context(context.id)
    assert context not in sandbox.list_code_contexts()
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(e2b.SandboxException, match=r"400.*cobol"):
        sandbox.create_code_context(language="cobol")


def test_a_timeout_interrupts_and_keeps_the_state(sandbox):
    sandbox.run_code("kept = 42")
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("import time; time.sleep(600); kept = 0", timeout=1)
    assert sandbox.run_code("kept", timeout=60).text == "42"


def test_state_survives_a_pause_and_a_fork():
    with Interpreter.create(network={"allow_public_traffic": False}) as parent:
        parent.run_code("kept = [42]")
        context = parent.create_code_context(language="bash")
        parent.pause()
        with pytest.raises(e2b.TimeoutException):
            parent.run_code("kept")

        resumed = Interpreter.connect(parent.sandbox_id)
        with resumed.fork()[0] as fork:
            assert fork.run_code("kept.append(1); kept").text == "[42, 1]"
            assert context in fork.list_code_contexts()
        assert resumed.run_code("kept").text == parent.run_code("kept").text == "[42]"


def test_a_kill_ends_a_cell():
    with Interpreter.create() as doomed:
        killing = threading.Thread(target=e2b.Sandbox.kill, args=[doomed.sandbox_id])
        code = "import time; print(end='started', flush=True); time.sleep(3600)"
        with pytest.raises(e2b.TimeoutException, match="was killed while the request was in progress"):
            doomed.run_code(code, on_stdout=lambda _: killing.start())
        killing.join()
