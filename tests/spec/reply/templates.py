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


TEMPLATES = {
    "json": template(json_call(), SPACED_THOUGHT, f"{{{{ {SPACED_OFF} }}}}"),
    "ascii": template(json_call("tojson(true, separators=(',', ':'))")),
    "xml": template(xml_call(), SPACED_THOUGHT, rf'{{{{ {SPACED_OFF} else open ~ "\n" }}}}'),
    "trailing": template(xml_call(r"\n")),
    "glm": template(glm_call(""), THOUGHT, f"{{{{ open }}}}{{{{ {OFF} }}}}"),
    "spaced": template(glm_call(r"\n")),
    "dsml": template(dsml_call("function_calls"), THOUGHT, f"{{{{ open }}}}{{{{ {OFF} }}}}"),
    "v4": (Path(__file__).parents[3] / "target/models/deepseek_v4.jinja").read_text(encoding="utf-8"),
}
NO_TOOLS = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|bot|>"
