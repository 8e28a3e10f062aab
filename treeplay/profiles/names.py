"""This module gives GPU kernels short names, and guesses their families from their full names.

A C++ kernel's name runs to hundreds of characters. Its short name is the function that does the
work, with its number format. Kernels that would share a short name each get the first words in
which their full names differ.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from treeplay.store.kernels import Family

# The first match decides, as an attention or MoE kernel often has "gemm" in its template arguments.
_FAMILY_PATTERNS: dict[Family, str] = {
    "communication": (
        r"[nr]ccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
        r"|deep_ep|nvshmem|quick_?reduce"
    ),
    "MoE": (
        r"moe|expert|topk_?gating|group(ed)?_?gemm|GroupProblemShape|MGrouped|matmul_ogs"
        r"|^bmm_.*dynBatch|_ep_(scatter|gather)"
    ),
    "attention": (
        r"attention|attn|fmha|flash(?!infer)|(?<![a-z])mla|Batch(Decode|Prefill)|paged|merge_?state"
        r"|^_fwd_(grouped_)?kernel(_stage\d\w*|_unified)?$"
    ),
    "matrix products": (
        r"(?<!fb)gemm|gemv|matmul|nvjet|cublas|^Cijk_|marlin|(?<![a-z])b?mm(?![a-z])"
    ),
}
_MAX_WORD_CHARS = 56
_MAX_NAME_CHARS = 90
# These functions only launch the operation that their template arguments name.
_WRAPPER = re.compile(r".*elementwise_kernel.*|reduce_kernel|(device_)?kernel\d?|kentry", re.I)
_FILLER = re.compile(
    r"gpu_\w*kernel\w*|\w*(Unary|Binary)Functor|ReduceOp|func_wrapper_t|enable_\w+|TensorIterator\w*"
    r"|void|const|unsigned|int|long|char|bool|true|false|lambda|operator|array|type|\d.*"
)
_NUMBER_FORMAT = re.compile(
    r"_*(nv_|hip_)?(b?float\d*|half|double|fp[48]|u?int8)(_(t|e\dm\d\w*))?", re.IGNORECASE
)
_CPP_WORD = re.compile(r"\b\w++(?!::)")  # A word before :: is only a namespace.
_MANGLED_PART = re.compile(r"L[a-z](?P<value>n?\d+)E|DF16[b_]|[ST]\d*_|(?P<length>\d{2,}|[3-9])|.")


def family_of(name: str) -> Family:
    # The types of a kernel's parameters may come from another family's library.
    name = name.rpartition(">(")[0] or name
    for family, pattern in _FAMILY_PATTERNS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return family
    return "other"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Return a different short name for each full name."""
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(names):
        alike[_main_words(name)].append(name)
    short: dict[str, str] = {}
    for main_words, group in alike.items():
        for name, added_words in _distinguishing_words(group).items():
            shortened = (_shortened(word, _MAX_WORD_CHARS) for word in added_words)
            head, *details = dict.fromkeys([*main_words, *shortened])
            text = f"{head}<{', '.join(details)}>" if details else head
            candidate = text = _shortened(text, _MAX_NAME_CHARS)
            number = 1
            while candidate in short.values():
                number += 1
                candidate = f"{text} #{number}"
            short[name] = candidate
    return short


def _main_words(name: str) -> tuple[str, ...]:
    """Return the function that does the work, and then its first number format if it has one."""
    words = [word for word in _words(name) if not _FILLER.fullmatch(word)]
    if not (_is_cpp(name) and words):
        return (_shortened(name, _MAX_WORD_CHARS),)
    formats = [word for word in words if _NUMBER_FORMAT.fullmatch(word)]
    operations = [word for word in words if not (_WRAPPER.fullmatch(word) or word in formats)]
    return _shortened((operations or words)[0], _MAX_WORD_CHARS), *formats[:1]


def _distinguishing_words(names: list[str]) -> dict[str, list[str]]:
    """Return, for each name, its words at the places where it parts from the other names."""
    added: dict[str, list[str]] = {name: [] for name in names}
    words = {name: _words(name) for name in names}
    groups = [names]
    for position in range(max(map(len, words.values()))):
        later_groups = []
        for group in (group for group in groups if len(group) > 1):
            by_word = defaultdict(list)
            for name in group:
                by_word[tuple(words[name][position : position + 1])].append(name)
            for word, members in by_word.items():
                later_groups.append(members)
                for name in members if len(by_word) > 1 else ():
                    added[name] += word
        groups = later_groups
    return added


def _is_cpp(name: str) -> bool:
    return name.startswith("_Z") or bool(re.search(r"\w[<(]", name))


def _words(name: str) -> list[str]:
    if name.startswith("_Z"):
        return _mangled_words(name)
    if not _is_cpp(name):
        return name.split("_")
    # A return type that is a template says nothing about the kernel.
    return _CPP_WORD.findall(
        re.sub(r"^std::enable_if<.*?>::type |\(anonymous namespace\)", "", name)
    )


def _mangled_words(name: str) -> list[str]:
    """Return the identifiers and numbers of a C++ name that torch left mangled, as on AMD GPUs.

    An identifier follows its length. One that another follows at once is only a namespace.
    """
    words, position = [], 0
    while part := _MANGLED_PART.match(name, position):
        position = part.end() + int(part["length"] or 0)
        if part["value"]:
            words.append(part["value"])
        elif part["length"] and not name[position : position + 1].isdigit():
            words.append(name[part.end() : position])
    return words


def _shortened(text: str, max_chars: int) -> str:
    kept = (max_chars - 3) // 2
    return text if len(text) <= max_chars else f"{text[:kept]}...{text[-kept:]}"
