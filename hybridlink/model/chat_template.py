"""An export's chat template: the model's own, behind a preamble that supplies the trained system prompt."""

from typing import Any

from hybridlink.model.renderer import Renderer

_START, _END = "{#- HybridLink: the trained system prompt, unless the messages bring one. #}\n", "{#- End of it. #}\n"
_DEFAULT = """\
{%- if messages[0]['role'] != 'system' %}
    {%- set messages = [{'role': 'system', 'content': PROMPT}] + messages %}
{%- endif %}
"""
_INTO_FIRST_TURN = """\
{%- if messages[0]['role'] == 'system' %}
    {%- set first = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}
    {%- set messages = [{'role': 'user', 'content': first}] + messages[2:] %}
{%- endif %}
"""
# What the renderer writes for a tokenizer without a template.
_PLAIN = """\
{%- for message in messages %}
    {{- ('' if message['role'] == 'system' else message['role'].title() + ': ') + message['content'] + '\\n' }}
{%- endfor %}
{{- 'Assistant:\\n' if add_generation_prompt else '' }}"""


def with_system_prompt(renderer: Renderer, system: str | None) -> Any:
    """The template under which `apply_chat_template` gives the prompt that the renderer gives."""
    own = renderer.tokenizer.chat_template
    preamble = _DEFAULT.replace("PROMPT", ascii(system)) if system else ""  # as a string literal, it stays text
    if not own:
        preamble += "{{- bos_token }}" * renderer.starts_with_bos()
    elif not renderer.has_system_role():
        preamble += _INTO_FIRST_TURN
    start = _START + preamble + _END
    return {name: start + one for name, one in own.items()} if isinstance(own, dict) else start + (own or _PLAIN)


def without_system_prompt(template: Any) -> Any:
    """The model's own template again. HybridLink takes the system prompt from the agent config or the user."""
    if isinstance(template, dict):
        return {name: without_system_prompt(one) for name, one in template.items()}
    if not (template and template.startswith(_START)):
        return template
    own = template.partition(_END)[2]
    return None if own == _PLAIN else own
