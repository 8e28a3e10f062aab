"""This child process sizes the text pool, so that the tokenizer's memory is freed when it exits.

It reads its arguments from stdin and writes a Pool or an InputError to stdout, both pickled.
"""

import gc
import os
import pickle
import signal
import sys

from treeplay.errors import InputError
from treeplay.traces.text.sizing import pool_from_tokenizer

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()
    # The words are so short that threads would add more CPU time than they save wall time.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        pool_or_error: object = pool_from_tokenizer(*pickle.load(sys.stdin.buffer))
    except InputError as error:
        pool_or_error = error
    sys.stdout.buffer.write(pickle.dumps(pool_or_error))
    sys.stdout.buffer.flush()
    os._exit(0)  # The kernel frees the memory faster than Python would.
