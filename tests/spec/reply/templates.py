"""Small chat templates, one for each form of call. They build their tags from pieces, as some real ones do."""

from pathlib import Path

TURNS = """
{%- set open, close = "<" ~ "think>", "</" ~ "think>" %}
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for m in messages %}
    {%- if m.role != "assistant" %}<|user|>{{ m.content }}{% continue %}{% endif -%}
    <|bot|>THOUGHT{{ m.content }}
    {%- for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor -%}
    <|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|bot|>PROMPT{% endif %}
"""
VALUE = "(value if value is string else value | tojson)"
PYTHON_VALUE = "(value if value is string or value is boolean or value is none else value | tojson)"
SPACED_THOUGHT = r'{{ open ~ "\n" ~ m.reasoning_content | default("") ~ "\n" ~ close ~ "\n\n" }}'
SPACED_OFF = r'open ~ "\n\n" ~ close ~ "\n\n" if enable_thinking is false'
THOUGHT, OFF = "{{ open ~ m.reasoning_content | default('') ~ close }}", "close if enable_thinking is false"


def template(call, thought="", prompt=""):
    return TURNS.replace("CALL", call).replace("THOUGHT", thought).replace("PROMPT", prompt)


def pairs(written):
    return "{% for key, value in f.arguments.items() %}{{ " + written + " }}{% endfor %}"


def json_call(dumped="tojson"):
    return (
        r"""{{ "\n" * (not loop.first) ~ "<tool_" ~ 'call>\n{"name": "' ~ f.name ~ '", "arguments": ' }}"""
        + f"{{{{ f.arguments | {dumped} }}}}"
        + r'{{ "}\n</tool_" ~ "call>" }}'
    )


def xml_call(trail=""):
    return (
        r'{{ "\n" * (not loop.first) ~ "<tool_" ~ "call>\n<function=" ~ f.name ~ ">\n" }}'
        + pairs(rf'"<parameter=" ~ key ~ ">\n" ~ {PYTHON_VALUE} ~ "\n</parameter>\n"')
        + rf'{{{{ "</function>\n</tool_" ~ "call>" ~ "{trail}" * loop.last }}}}'
    )


def glm_call(gap):
    return (
        f'{{{{ "{gap}<tool_" ~ "call>" ~ f.name ~ "{gap}" }}}}'
        + pairs(f'"<arg_key>" ~ key ~ "</arg_key>{gap}<arg_value>" ~ {VALUE} ~ "</arg_value>{gap}"')
        + '{{ "</tool_" ~ "call>" }}'
    )


def dsml_call(group):
    return (
        '{% set D = "\uff5cDS" ~ "ML\uff5c" %}'
        + rf"""{{{{ ("\n\n<" ~ D ~ "{group}>\n") * loop.first ~ "<" ~ D ~ 'invoke name="' ~ f.name ~ '">\n' }}}}"""
        + pairs(
            """"<" ~ D ~ 'parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' """
            rf'~ {VALUE} ~ "</" ~ D ~ "parameter>\n"'
        )
        + rf'{{{{ "</" ~ D ~ "invoke>\n" ~ ("</" ~ D ~ "{group}>") * loop.last }}}}'
    )


# As in Gemma 4's, keys are sorted, results continue the model's turn, and the text of a turn comes after them.
GEMMA = r"""
{%- macro write(value) %}
    {%- if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is mapping %}{{ "{" }}
        {%- for key in value | sort %}{{ "," * (not loop.first) ~ key }}:{{ write(value[key]) }}{% endfor %}{{ "}" }}
    {%- elif value is iterable %}[{% for item in value %}{{ "," * (not loop.first) ~ write(item) }}{% endfor %}]
    {%- else %}{{ value if value is none else value | tojson }}{% endif %}
{%- endmacro %}
{{- bos_token }}
{%- if enable_thinking or tools %}{{ "<|turn>system\n" ~ ("<|think|>\n" if enable_thinking else "") }}
    {%- for tool in tools or [] %}<|tool>declaration:{{ tool.function.name }}<tool|>{% endfor %}{{ "<turn|>\n" }}
{%- endif %}
{%- set turn = namespace(open=false, names={}, text="") %}
{%- for m in messages %}
    {%- if m.role == "tool" %}
        {{- "<|tool_response>response:" ~ turn.names[m.tool_call_id] ~ write({"value": m.content}) }}<tool_response|>
    {%- elif m.role == "assistant" %}
        {{- "" if turn.open else "<|turn>model\n" }}
        {%- if m.reasoning_content %}{{ "<|channel>thought\n" ~ m.reasoning_content ~ "\n<channel|>" }}{% endif %}
        {%- for call in m.tool_calls or [] %}
            {%- set turn.names = dict(turn.names, **{call.id: call.function.name}) -%}
            <|tool_call>call:{{ call.function.name ~ write(call.function.arguments) }}<tool_call|>
        {%- endfor %}
        {%- set turn.open, turn.text = true, m.content.split("<channel|>")[-1] %}
    {%- else %}{{ "<|turn>" ~ m.role ~ "\n" ~ m.content ~ "<turn|>\n" }}{% set turn.open = false %}
    {%- endif %}
    {%- if turn.text and (loop.last or loop.nextitem.role != "tool") %}
        {{- turn.text ~ "<turn|>\n" }}{% set turn.text = "" %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and not turn.open %}
    {{- "<|turn>model\n" ~ ("" if enable_thinking else "<|channel>thought\n<channel|>") }}
{%- endif %}
"""
TEMPLATES = {
    "json": template(json_call(), SPACED_THOUGHT, f"{{{{ {SPACED_OFF} }}}}"),
    "ascii": template(json_call("tojson(true, separators=(',', ':'))")),
    "xml": template(xml_call(), SPACED_THOUGHT, rf'{{{{ {SPACED_OFF} else open ~ "\n" }}}}'),
    "trailing": template(xml_call(r"\n")),
    "glm": template(glm_call(""), THOUGHT, f"{{{{ open }}}}{{{{ {OFF} }}}}"),
    "spaced": template(glm_call(r"\n")),
    "dsml": template(dsml_call("function_calls"), THOUGHT, f"{{{{ open }}}}{{{{ {OFF} }}}}"),
    "gemma": GEMMA,
    "v4": (Path(__file__).parents[3] / "target/models/deepseek_v4.jinja").read_text(encoding="utf-8"),
}
NO_TOOLS = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|bot|>"
