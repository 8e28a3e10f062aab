"""What the command lines of `ab`, `bisect` and `tune` share."""

from treeplay.cli.parser import Parser
from treeplay.cli.run import perform_and_show
from treeplay.experiments.options import OPTIONS, OWN_OPTIONS, Options

_FIRST = ("serve", "serve_stop", "vary")


def parser_for(name: str, usage: str, description: str, examples: str) -> Parser:
    parser = Parser(f"treeplay {name}", description, examples)
    parser.usage = f"treeplay {name} --serve COMMAND {usage} [the flags of a run]"
    parser.add_options(OPTIONS[each] for each in _FIRST)
    parser.add_options(OWN_OPTIONS[name].values())
    parser.add_options(option for each, option in OPTIONS.items() if each not in _FIRST)
    return parser


def conduct(name: str, parser: Parser, argv: list[str]) -> int:
    return perform_and_show(Options(vars(parser.parse(argv)), experiment=name))
