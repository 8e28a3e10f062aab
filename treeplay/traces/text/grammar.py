"""This module generates seeded text that resembles a coding agent's context.

`$rule` stands for one of that rule's alternatives. `$name` is one of a few identifiers that are
drawn again for each snippet, so that names recur nearby, as in real code, and seldom further away.

Any edit to the rules changes the prompts. The text affects acceptance length, so runs from before
and after such an edit would not be comparable.
"""

import re
from random import Random

_WORD_RULES = {
    "noun": """account action address agent archive array asset batch block body branch bucket
        buffer build cache call chain channel chart check child client clock cluster code column
        command comment config content context count cursor customer data date delay depth device
        digest document domain driver edge element engine entry error event feature field file
        filter flag folder format frame graph group handle header history host image index input
        item job key label layer layout length level limit line link list lock log map member
        memory message method metric mode model module node number object offset option order
        output owner package page parent path pattern payment peer plan point policy pool port
        price process profile project query queue range rate reader record region report request
        resource response result role route row rule sample scale scope score server service
        session shape signal size slot source stack stage state status step storage store stream
        table tag target task template test text thread ticket title token topic total track tree
        type unit user value version view volume weight window worker writer zone""",
    "verb": """accept add apply attach build cancel check clean clear close collect compare convert
        copy create delete drop emit enable ensure expand export extract fetch fill find finish
        flush format get handle import insert join keep load mark match merge move open patch
        prepare print process publish pull push read reduce refresh register release remove render
        replace reset resolve restore run save scan select send set skip sort split start stop
        submit sync track trim update upload validate verify wait watch wrap write""",
    "adjective": """active base broken current default empty extra final first full global hidden
        initial inner invalid large last latest local main missing new next old open optional
        partial pending previous primary private public raw ready recent remote safe shared short
        single slow small stable temporary unique unknown valid wrong""",
    "type": "int str bool float bytes dict list Path Any list[str] set[int]",
    "compare": "== != < > <= >=",
    "error": "ValueError KeyError TypeError RuntimeError OSError IndexError TimeoutError",
    "level": "INFO INFO DEBUG WARN ERROR",
    "folder": "src lib app tests core api tools internal scripts docs",
    "suffix": "py py py ts go rs json md yaml",
    "link": "when because unless before after if while until",
}

# Alternatives are separated by " | ".
_PHRASE_RULES = {
    "identifier": "$noun | $noun_$noun | $adjective_$noun | $noun_$noun",
    "function": "$verb_$noun | $verb_$name | $verb",
    "path": "$folder/$noun/$name.$suffix | $folder/$name.$suffix | $folder/$verb_$noun.py",
    "literal": '$number | "$noun" | "$adjective $noun" | None | True | False | [] | $digit',
    "value": "$name | $name | $literal | self.$name | $name.$noun | $name[$digit] | len($name)",
    "call": "$function($value) | self.$function($name, $value) | $name.$verb($noun=$value)"
    " | $Noun$Noun($name, $noun=$literal) | $name.$function()",
    "test": "$name $compare $value | not $name | $name is None | $value in $name | $call",
    "statement": "$name = $call | $name = $call | self.$name = $value | $call | $name += $value"
    ' | $name = await $call | assert $test | log.info("$clause: %s", $name) | # $clause'
    " | $name = [$call for $noun in $name if $test] | $name, $name = $value, $value",
    "python": "    $statement\n |     $statement\n |     if $test:\n        return $value\n"
    ' |     if $test:\n        raise $error("$clause")\n'
    " |     for $noun in $name:\n        $statement\n        $statement\n"
    " |     try:\n        $statement\n    except $error as error:\n        $statement\n"
    " |     with $call as $noun:\n        $statement\n",
    "script": "  const $noun$Noun = await $verb$Noun($name, $number);\n"
    " |   if ($name $compare $number) {\n    return $name.$noun;\n  }\n |   // $clause\n"
    " |   let { $noun, $name } = this.$noun$Noun;\n |   $name.map(($noun) => $name.$verb());\n",
    "go": "\t$name, err := $noun.$Verb$Noun(ctx, $name)\n | \t$name.$Noun = $number\n"
    ' | \tif err != nil {\n\t\treturn fmt.Errorf("$verb $noun: %w", err)\n\t}\n',
    "member": '  "$identifier": $number,\n |   "$name": "$adjective $noun",\n'
    ' |   "$noun": ["$noun", "$name"],\n |   "$adjective": true,\n |   "$noun": "$path",\n'
    ' |   "$noun": { "id": $number, "$noun": null },\n',
    "output": "$path:$number: $statement\n | $path:$number:$digit: warning: $clause\n"
    " | tests/test_$noun.py::test_$function PASSED\n | $level [$noun] $clause ($number ms)\n"
    " | $level $verb $name $noun=$number $noun=$adjective\n | modified: $path\n",
    "command": 'grep -rn "$name" $folder | pytest -q $folder -k $noun | git status | make $verb'
    " | tail -n $number $noun.log | npm run $verb -- --$noun $name | python $path --$adjective",
    "frame": '  File "$path", line $number, in $function\n    $statement\n',
    "change": "+    $statement\n | -    $statement\n |      $statement\n | +    if $test:\n",
    "clause": "the $noun is $adjective | we $verb the $adjective $noun | $name has no $noun"
    " | each $noun needs a $noun | it cannot $verb this $noun | the $noun $noun was $adjective"
    " | they $verb every $noun in the $noun | no $adjective $noun is left to $verb",
    "sentence": "I will $verb the $noun $link $clause. | It looks like $clause, so $clause."
    " | $Verb `$name` $link $clause. | Note that $clause. | Can you $verb the $noun in $path?"
    " | The $adjective $noun fails $link $clause. | Now $clause, but $clause.",
    "snippet": "def $function($name: $type, $name=$literal) -> $type:\n$python$python$python\n"
    ' | def $function(self, $name):\n    """$Verb the $noun $link $clause."""\n$python$python\n'
    " | from $noun.$noun import $Noun, $function\n\nclass $Noun$Noun($Noun):\n"
    "    $name: $type = $literal\n    $identifier: $type\n\n"
    " | export function $verb$Noun($name: $Noun) {\n$script$script$script}\n\n"
    " | func (s *$Noun) $Verb$Noun($name string) error {\n$go$go\treturn nil\n}\n\n"
    ' | {\n$member$member$member$member  "$noun": $number\n}\n'
    " | $ $command\n$output$output$output$output\n"
    " | Traceback (most recent call last):\n$frame$frame$error: $clause\n\n"
    " | --- a/$folder/$noun.py\n@@ -$number,$digit +$number,$digit @@\n$change$change$change\n"
    " | $sentence $sentence $sentence\n\n",
}
_NAMES_PER_SNIPPET = 5


def _parse(alternative: str) -> tuple[str, list[tuple[str, str]]]:
    """Return an alternative's leading text, and each rule in it with the text that follows."""
    leading_text, *rest = re.split(r"\$([A-Z]?[a-z]+)", alternative)
    return leading_text, list(zip(rest[::2], rest[1::2], strict=True))


def generate(seed: int, characters: int) -> str:
    """Return at least `characters` characters of text."""
    choices = {rule: words.split() for rule, words in _WORD_RULES.items()}
    choices |= {rule: phrases.split(" | ") for rule, phrases in _PHRASE_RULES.items()}
    choices |= {rule.title(): [w.title() for w in choices[rule]] for rule in ("noun", "verb")}
    choices |= {"digit": list("0123456789"), "number": [str(n) for n in range(10, 500)]}
    rules = {rule: list(map(_parse, texts)) for rule, texts in choices.items()}
    random = Random(f"text {seed}").random

    def expand(rule: str) -> str:
        alternatives = rules[rule]
        text, rest = alternatives[int(random() * len(alternatives))]
        for inner_rule, literal in rest:
            text += expand(inner_rule) + literal
        return text

    snippets = []
    while characters > 0:
        rules["name"] = [(expand("identifier"), []) for _ in range(_NAMES_PER_SNIPPET)]
        snippets.append(expand("snippet"))
        characters -= len(snippets[-1])
    return "".join(snippets)
