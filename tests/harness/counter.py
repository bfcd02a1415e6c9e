"""A process whose whole state is in its memory."""

SCRIPT = """
import itertools, os, time
mark = os.open("/dev/shm/mark", os.O_RDONLY | os.O_CREAT)
for number in itertools.count(1):
    os.write(1, b"%d %d %s\\n" % (number, os.getpid(), os.pread(mark, 9, 0).strip()))
    time.sleep(0.1)
"""


class Counter:
    """Reading it fails if a number is lost or repeated, or if its pid changes."""

    def __init__(self, sandbox):
        self.process = sandbox.stream(["python3", "-S", "-c", SCRIPT])
        self.id = self.process.id
        self.last, self.pid = 0, None
        self._marks = 0
        self.assert_counts_on(sandbox)

    def assert_counts_on(self, sandbox):
        """Reads up to a line that was written after this call began."""
        self._marks += 1
        sandbox.run(f"echo {self._marks} >/dev/shm/mark").check()
        for output in self.process:
            for line in output.data.decode().splitlines():
                number, pid, *mark = map(int, line.split())
                assert (number, pid) == (self.last + 1, self.pid or pid)
                self.last, self.pid = number, pid
            if mark == [self._marks]:
                return
        raise AssertionError("the counter has ended")
