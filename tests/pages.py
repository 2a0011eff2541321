"""Parses the manual's pages, and executes the code blocks of a page in a test project."""

import contextlib
import io
import os
import re

from project import BIN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FILE_HEADER_PATTERN = re.compile(r"# (add to )?(Snakefile|[\w-]+\.(?:py|yaml|sh))\n")
VERSION_PATTERN = re.compile(r"\b(?=\d*[a-f])[0-9a-f]{12}\b|\b\d{12}\b")
TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d)?")


def read_code_blocks(page, language):
    """Return the content of each code block of `page` that is marked as `language`."""
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text())
    return [content for block_language, content in blocks if block_language == language]


def normalize_output(output):
    """Replace the version ids and times in `output`, and collapse its whitespace."""
    output = VERSION_PATTERN.sub("VERSION", output)
    output = TIME_PATTERN.sub("TIME", output)
    return " ".join(output.split())


def assert_output_matches(expected, actual):
    """Assert that `actual` contains the fragments of `expected` between its `...`, in order."""
    remainder = normalize_output(actual)
    for fragment in filter(None, map(normalize_output, expected.split("..."))):
        _, match, remainder = f" {remainder} ".partition(f" {fragment} ")
        assert match, f"The page shows\n{fragment}\nbut the output was\n{actual}"


class PageRunner:
    """Executes a page's code blocks in order, and fails on a block that it cannot execute.

    A block that starts with `# NAME` is written to that file, and one with `# add to NAME` is
    appended to it. Any other Python block is executed, and a `text` block is its expected output.
    A command in a `console` block must succeed, unless its expected output contains an error.
    """

    def __init__(self, page, project):
        self.pending_blocks = CODE_BLOCK_PATTERN.findall((ROOT / "docs" / page).read_text())
        self.project = project
        self.namespace = {}
        self.python_output = ""
        project.env["PATH"] = f"{BIN}{os.pathsep}{project.env['PATH']}"

    def run_remaining_blocks(self):
        while self.pending_blocks:
            self.run_next_block()

    def run_until_after(self, substring):
        """Execute the blocks up to and including the next one that contains `substring`."""
        while substring not in self.run_next_block():
            pass

    def run_next_block(self):
        """Execute the next block, and return its content."""
        language, content = self.pending_blocks.pop(0)
        if header := FILE_HEADER_PATTERN.match(content):
            mode = "a" if header[1] else "w"
            with (self.project / header[2]).open(mode) as file:
                file.write(content)
        elif language == "python":
            stdout = io.StringIO()
            with contextlib.chdir(self.project.directory), contextlib.redirect_stdout(stdout):
                exec(content, self.namespace)
            self.python_output = stdout.getvalue()
        elif language == "text":
            assert_output_matches(content, self.python_output)
        else:
            assert language == "console" and content.startswith("$ "), content
            for entry in re.split(r"^\$ ", content, flags=re.MULTILINE)[1:]:
                command, _, expected_output = entry.partition("\n")
                expect_success = not re.search("^error: ", expected_output, re.MULTILINE)
                assert_output_matches(expected_output, self.run_shell(command, expect_success))
        return content

    def run_shell(self, command, expect_success=True):
        """Run the shell `command` in the project, and return its stdout and stderr interleaved."""
        result = self.project.run_command(
            "sh",
            "-c",
            f"exec 2>&1; {command}",
            expect_success=expect_success,
            expect_error_message=False,
        )
        return result.stdout
