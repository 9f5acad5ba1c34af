"""Small chat templates that show tools and calls as each family's published template does.

Each has its family's markers and habits: which of them are special tokens, whether it lists the tools,
whether it writes earlier calls, and what it demands of them.
"""

import dataclasses
import json

from tests.checkpoints import add_tokens, edit_json

LISTING = "{% if tools %}Functions: {{ tools | tojson }}\n{% endif %}"
NINE = "{% if call.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
NAME, ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
TEXT_ARGUMENTS = "{{ '' + call.function.arguments }}"  # fails on a dict
OPEN, CLOSE, BEGIN, SEP, END = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
)
KIMI = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)


def template(call="", *, opening="", between="", closing="", listing=LISTING, header="<|turn|>"):
    calls = (
        f"{{% if message.tool_calls %}}{opening}{{% for call in message.tool_calls %}}"
        f"{{{{ '' if loop.first else {json.dumps(between)} }}}}{call}{{% endfor %}}{closing}{{% endif %}}"
    )
    return (
        f"{listing}{{% for message in messages %}}{header}{{{{ message.role }}}}\n"
        f"{{{{ message.tool_call_id }}}}{{{{ message.content }}}}{calls if call else ''}<|end|>{{% endfor %}}"
        f"{header}assistant\n{{{{ begin }}}}"
    )


def as_object(key, more=""):
    return f'{{"name": "{NAME}", "{key}": {ARGUMENTS}{more}}}'


def each_argument(text, value="value if value is string else value | tojson"):
    shown = text.replace("KEY", "{{ key }}").replace("VALUE", f"{{{{ {value} }}}}")
    return f"{{% for key, value in call.function.arguments | items %}}{shown}{{% endfor %}}"


# As Qwen3.5's, it writes True, False and None as Python does.
XML_ARGUMENTS = each_argument(
    "<parameter=KEY>\nVALUE\n</parameter>\n",
    "value | tojson if value is iterable and value is not string else value",
)
QUOTE = '<|"|>'
GLM = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
BRACED = (
    "{% macro braced(v) %}{% if v is mapping %}{{ '{' }}{% for key, each in v | dictsort %}"
    "{{ key }}:{{ braced(each) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    f"{{% elif v is string %}}{QUOTE}{{{{ v }}}}{QUOTE}"
    "{% elif v is iterable %}[{% for each in v %}{{ braced(each) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
GEMMA_CALL = f"<|tool_call>call:{NAME}{{{{ braced(call.function.arguments) }}}}<tool_call|>"


@dataclasses.dataclass(frozen=True)
class Family:
    template: str
    reply: str  # calls weather({"city": "Köln"}) and then, if the family can, now({})
    special: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()  # added tokens that are not special
    arguments: tuple[str, str] = ('{"city": "Köln"}', "{}")  # of the two calls, as the reply has them


CITY = '{"city": "Köln"}'
WEATHER, NOW = f'{{"name": "weather", "arguments": {CITY}}}', '{"name": "now", "arguments": {}}'
LLAMA = f'{{"name": "weather", "parameters": {CITY}}}'
WITH_ID = NINE + as_object("arguments", ', "id": "{{ call.id }}"')
XML_CITY, BRACED_CITY = "<parameter=city>\nKöln\n</parameter>\n", f"{{city:{QUOTE}Köln{QUOTE}}}"
GLM_CITY = "<arg_key>city</arg_key>\n<arg_value>Köln</arg_value>\n"
GLM_CALL = f"<tool_call>{NAME}\n" + each_argument("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n")
GLM_REPLY = f"<tool_call>weather\n{GLM_CITY}</tool_call>\n<tool_call>now\n</tool_call>"
FAMILIES = {
    "qwen-xml": Family(
        template(f"<tool_call>\n<function={NAME}>\n{XML_ARGUMENTS}</function>\n</tool_call>", between="\n"),
        f"<tool_call>\n<function=weather>\n{XML_CITY}</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        plain=GLM[:2],
        arguments=(XML_CITY, ""),
    ),
    "glm": Family(
        template(f"{GLM_CALL}</tool_call>", between="\n"), GLM_REPLY, plain=GLM, arguments=(GLM_CITY, "")
    ),
    "glm-compact": Family(
        template(GLM_CALL.replace("\n", "") + "</tool_call>"),
        GLM_REPLY.replace("\n", ""),
        special=GLM[2:],
        arguments=(GLM_CITY.replace("\n", ""), ""),
    ),
    "gemma4": Family(
        BRACED + template(GEMMA_CALL),
        f"<|tool_call>call:weather{BRACED_CITY}<tool_call|><|tool_call>call:now{{}}<tool_call|>",
        special=("<|tool_call>", "<tool_call|>", QUOTE),
        arguments=(BRACED_CITY, "{}"),
    ),
    "qwen": Family(
        template(f"<tool_call>\n{as_object('arguments')}\n</tool_call>", between="\n"),
        f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
        plain=("<tool_call>", "</tool_call>"),
    ),
    "llama3": Family(template(as_object("parameters"), header="<|start_header_id|>"), LLAMA),
    "llama4": Family(
        template(as_object("parameters"), header="<|header_start|>"),
        LLAMA + '{"name": "now", "parameters": {}}',
    ),
    "mistral": Family(
        template(WITH_ID, opening="[TOOL_CALLS][", between=", ", closing="]"),
        f"[TOOL_CALLS][{WEATHER}, {NOW}]",
        special=("[TOOL_CALLS]",),
    ),
    "mistral-spaced": Family(
        template(WITH_ID, opening="[TOOL_CALLS] [", between=", ", closing="]"),
        f"[TOOL_CALLS] [{WEATHER}, {NOW}]",
        special=("[TOOL_CALLS]",),
    ),
    "mistral-ids": Family(
        template(f"{NINE}[TOOL_CALLS]{NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{ARGUMENTS}"),
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{CITY}[TOOL_CALLS]now[CALL_ID]ZZZZZZZZZ[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "mistral-args": Family(
        template(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"),
        f"[TOOL_CALLS]weather[ARGS]{CITY}[TOOL_CALLS]now[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[ARGS]"),
    ),
    "granite": Family(
        template(listing="{% if tools %}Begin a list of calls with <|tool_call|>. {% endif %}" + LISTING),
        f"<|tool_call|>[{WEATHER}, {NOW}]",
        special=("<|tool_call|>",),
    ),
    "deepseek-v3": Family(
        template(
            f"{BEGIN}function{SEP}{NAME}\n```json\n{TEXT_ARGUMENTS}\n```{END}",
            opening=OPEN,
            between="\n",
            closing=CLOSE,
            listing="",
        ),
        f"{OPEN}{BEGIN}function{SEP}weather\n```json\n{CITY}\n```{END}\n"
        f"{BEGIN}function{SEP}now\n```json\n{{}}\n```{END}{CLOSE}",
        plain=(OPEN, CLOSE, BEGIN, SEP, END),
    ),
    "deepseek-v3.1": Family(
        template(f"{BEGIN}{NAME}{SEP}{TEXT_ARGUMENTS}{END}", opening=OPEN, closing=CLOSE, listing=""),
        f"{OPEN}{BEGIN}weather{SEP}{CITY}{END}{BEGIN}now{SEP}{{}}{END}{CLOSE}",
    ),
    "kimi": Family(
        template(
            f"{KIMI[1]}{{{{ call.id }}}}{KIMI[2]}{ARGUMENTS}{KIMI[3]}",
            opening=KIMI[0],
            closing=KIMI[4],
            listing="{% if tools %}tool_declare<|im_middle|>{{ tools | tojson }}{% endif %}",
        ),
        f"{KIMI[0]}{KIMI[1]}functions.weather:0{KIMI[2]}{CITY}{KIMI[3]}"
        f"{KIMI[1]}functions.now:1{KIMI[2]}{{}}{KIMI[3]}{KIMI[4]}",
        special=KIMI,
    ),
}

CITIES = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "東京", "</tool_call>"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Of a city.", "parameters": CITIES}},
    {"type": "function", "function": {"name": "now"}},
]


def with_tools(folder, family):
    """Gives a tiny checkpoint a family's template, and its markers some of the ids that had no text."""
    chosen = FAMILIES[family]
    add_tokens(folder, chosen.special, chosen.plain)
    edit_json(folder / "tokenizer_config.json", chat_template=chosen.template)
    return folder
