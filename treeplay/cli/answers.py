from treeplay.cli.terminal.answers import AnswerView as AnswerView  # FORWARD
