"""Check the command of --serve or --after, and fill in one run's values.

The command is split into words as a shell would split it, but no shell runs it, so a value always
stays within its word. Where the command itself passes text to a shell, after `sh -c` or `ssh`, a
placeholder takes only values that need no quoting.
"""

import hashlib
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from treeplay.errors import InputError
from treeplay.servers.endpoint import parse_endpoint
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.redaction.text import redact_text
from treeplay.settings import Settings
from treeplay.values import split_command

BUILTIN_PLACEHOLDERS = ("port", "conc")
AFTER_PLACEHOLDERS = ("url", "out")  # --after has these too
CONTAINER_PROGRAMS = ("docker", "docker-compose", "podman", "nerdctl", "ctr")
REMOTE_PROGRAMS = ("ssh", "srun", "sbatch", "salloc", "kubectl", "helm")

_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATOR = re.compile(r"&&?|\|\|?|;|<|[\d&]?>.*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "su")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*")
_PORT = re.compile(r"(?:^| )(?:--port[ =]|PORT=)(\d{1,5})\b")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".env", ".toml", ".yaml", ".yml")
_MAX_SCRIPT_BYTES = 1 << 20
_SYSTEM_VARIABLES = ("PATH", "HOME", "USER", "SHELL", "PWD", "LANG", "TERM", "TMPDIR", "ENV", "IFS")


def variable_of(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()


def as_variables(values: Mapping[str, str]) -> dict[str, str]:
    return {variable_of(name): value for name, value in values.items()}


def fill_command(command: str, values: Mapping[str, str]) -> list[str]:
    """Split the command into words, and fill in its placeholders.

    A word that is only an empty value is left out, so that --vary can turn a flag on and off.
    """
    words = split_command(command)
    is_remote = _first_remote_index(words) < len(words)
    filled_words = []
    for word in words:
        if word.startswith("~/") and not is_remote:
            word = f"{Path.home()}{word[1:]}"
        text = _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word)
        if text or not word:
            filled_words.append(text)
    if filled_words and _ASSIGNMENT.match(words[0]):
        return ["env", *filled_words]
    return filled_words


def placeholder_values(settings: Settings) -> dict[str, str]:
    """Return each placeholder's value. In an open loop with no cap, `conc` is empty."""
    port = parse_endpoint(settings.url[0]).url().port
    return {"port": str(port), "conc": str(settings.conc or "")} | settings.vary


def after_values(settings: Settings, out: Path) -> dict[str, str]:
    url = parse_endpoint(settings.url[0]).base
    return {"url": url, "out": str(out.absolute())} | placeholder_values(settings)


def display_command(
    template: str, values: Mapping[str, str], settings: Settings, secrets: Secrets
) -> str:
    """Return the redacted command as a user would type it, with its variables before it."""
    prefix = [f"{name}={shlex.quote(text)}" for name, text in as_variables(values).items()]
    words = shlex.join(secrets.redact(fill_command(template, values)))
    return " ".join([*prefix, redact_text(words, settings)])


def assignments(words: Sequence[str]) -> list[tuple[str, str]]:
    """Return the name and the value of each word such as `NAME=value`."""
    return [word.partition("=")[::2] for word in words if _ASSIGNMENT.match(word)]


def script_digests(settings: Settings) -> dict[str, str]:
    """Return a digest of each script or config file that the command names.

    A digest has two bytes. That shows nearly every edit, but cannot confirm a guess of a secret in
    the file.
    """
    words = fill_command(settings.serve or "", placeholder_values(settings))
    names = [*words, *re.split(r"[\s=;]+", " ".join(words))]
    digests = {}
    for name in names:
        program_path = shutil.which(name) if name == words[0] else None
        path = Path(program_path or name)
        try:
            if path.is_file() and path.stat().st_size < _MAX_SCRIPT_BYTES:
                content = path.read_bytes()
                if path.suffix in _SCRIPT_SUFFIXES or content.startswith(b"#!"):
                    digests[redact_text(name, settings)] = hashlib.sha256(content).hexdigest()[:4]
        except OSError:  # most words are not files, and some are too long to be a file name
            continue
    return digests


def placeholders(command: str) -> list[str]:
    return _PLACEHOLDER.findall(command)


def remote_launcher(command: str) -> str | None:
    """Return the program, if any, that runs the server in a container or on another machine."""
    names = (Path(word).name for word in " ".join(split_command(command)).split())
    return next((name for name in names if name in (*CONTAINER_PROGRAMS, *REMOTE_PROGRAMS)), None)


def literal_ports(command: str) -> set[int]:
    ports = map(int, _PORT.findall(" ".join(split_command(command))))
    return {port for port in ports if port < 2**16}


def literal_port(command: str) -> int | None:
    """Return the N of `--port N`, if that is certain to be where the server is reached."""
    ports = literal_ports(command)
    return ports.pop() if len(ports) == 1 and not remote_launcher(command) else None


def check_names(names: Sequence[str]) -> None:
    """Refuse names of --vary that clash with each other or with a reserved variable."""
    for index, name in enumerate(names):
        variable = variable_of(name)
        if variable in ("CONC", "RATE"):
            raise InputError(f"--vary {name}: give these values to --{variable.lower()}")
        if variable == "PORT":
            raise InputError(f"--vary {name}: the port is that of --url; choose another name")
        if variable in _SYSTEM_VARIABLES and name != variable:
            raise InputError(f"--vary {name} would replace ${variable}; choose another name")
        if variable in map(variable_of, names[:index]):
            raise InputError(f"--vary {name} is given twice; list all its values at once")


def check_command(flag: str, command: str, varied: Mapping[str, Sequence[str]]) -> None:
    """Refuse a command that cannot work as it is written."""
    words = split_command(command)
    script_indexes = list(_shell_script_indexes(words))
    names = {variable_of(name): name for name in (*BUILTIN_PLACEHOLDERS, *varied)}
    for index, word in enumerate(words):
        for name in placeholders(word):
            # In a shell's script, braces may be another program's, as in awk '{print}'.
            is_placeholder = index not in script_indexes or get_close_matches(name, names.values())
            if is_placeholder and name not in names.values():
                raise InputError(
                    f"{flag}: nothing fills {{{name}}}; the placeholders are "
                    f"{', '.join(names.values())}. Correct it, give --vary {name}=..., or put the "
                    "command in a script if the braces are the server's own"
                )
        if index in script_indexes:
            _check_script(flag, word, varied)
        elif _OPERATOR.fullmatch(word):
            remedy = "put the command in a script, or in sh -c '...'"
            raise InputError(
                f"{flag}: no shell runs the command, so {word[:3]} has no effect; {remedy}"
            )
        elif unexpanded := [name for name in _VARIABLE.findall(word) if name in names]:
            raise InputError(
                f"{flag}: no shell runs the command, so ${unexpanded[0]} would not be expanded; "
                f"write {{{names[unexpanded[0]]}}}"
            )
    program = (fill_command(command, {}) or [""])[0]
    if not placeholders(program) and not shutil.which(program):
        _refuse_program(flag, program)


def _refuse_program(flag: str, program: str) -> None:
    if not Path(program).is_file():
        raise InputError(f"{flag}: there is no program {program[:80]!r}; give its full path")
    remedy = f"run chmod +x {program}" if "/" in program else f"write ./{program}"
    raise InputError(f"{flag}: {program} cannot be run as it is; {remedy}, or put bash before it")


def _check_script(flag: str, script: str, varied: Mapping[str, Sequence[str]]) -> None:
    for name in placeholders(script):
        for value in varied.get(name, ()):
            if value and shlex.quote(value) != value:
                raise InputError(
                    f"{flag}: a shell would read {{{name}}}, and would not take {value!r} as one "
                    f'word; write "${variable_of(name)}" there, or with ssh use values that need '
                    "no quoting"
                )


def _shell_script_indexes(words: Sequence[str]) -> Iterator[int]:
    """Yield the indexes of the words that a shell reads: those after `sh -c` or `ssh`."""
    has_shell = False
    for index, word in enumerate(words[: _first_remote_index(words)]):
        if has_shell and _SCRIPT_FLAG.fullmatch(words[index - 1]):
            yield index
        has_shell |= Path(word).name in _SHELLS
    yield from range(_first_remote_index(words), len(words))


def _first_remote_index(words: Sequence[str]) -> int:
    """Return the index of the word after `ssh`, or the number of words if there is no ssh."""
    return next(
        (index + 1 for index, word in enumerate(words) if Path(word).name == "ssh"), len(words)
    )
