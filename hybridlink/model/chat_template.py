"""These preambles give a chat template the trained system prompt, and a call syntax if it has none."""

from collections.abc import Sequence
from typing import Any

from hybridlink.model.agent_config import DENSITY_LINE
from hybridlink.model.renderer import Renderer

_START, _END = "{#- HybridLink: the trained system prompt, unless the messages bring one. #}\n", "{#- End of it. #}\n"
_DEFAULT = """\
{%- if messages[0]['role'] != 'system' %}
    {%- set messages = [{'role': 'system', 'content': PROMPT}] + messages %}
{%- endif %}
"""
# This preamble does what `AgentConfig.with_density` does.
_DENSITY = """\
{%- set hybridlink_system = messages[0]['content'] if messages[0]['role'] == 'system' else '' %}
{%- set hybridlink_rest = messages[1:] if messages[0]['role'] == 'system' else messages %}
{%- if hybridlink_system.startswith(LINE) %}
    {%- set density = density | default(hybridlink_system.partition('\\n')[0][LINE | length:] | int, true) %}
    {%- set hybridlink_system = hybridlink_system.partition('\\n')[2] %}
{%- endif %}
{%- set density = density | default(DENSITIES[0], true) %}
{%- if density not in DENSITIES %}
    {{- raise_exception('density should be one of DENSITIES') }}
{%- endif %}
{%- set hybridlink_system = [LINE ~ density, hybridlink_system] | select | join('\\n') %}
{%- set messages = [{'role': 'system', 'content': hybridlink_system}] + hybridlink_rest %}
"""
_INTO_FIRST_TURN = """\
{%- if messages[0]['role'] == 'system' %}
    {%- set first = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}
    {%- set messages = [{'role': 'user', 'content': first}] + messages[2:] %}
{%- endif %}
"""
# This preamble writes Hermes' syntax into plain messages. A tool's signature takes a third of its schema's tokens.
# It skips a null tool, with which llama.cpp probes a template, and the line break that vLLM leaves before a call.
_TOOL_CALLS = """\
{%- macro hybridlink_type(schema) %}
    {%- if schema is not mapping or schema.keys() | reject('in', ['type', 'enum', 'title', 'description']) | list %}
        {{- schema | tojson }}
    {%- else %}
        {%- set kinds = schema['enum'] | map('tojson') | list if 'enum' in schema else schema.get('type', 'any') %}
        {{- kinds if kinds is string else kinds | join(' | ') }}
        {{- ' (' ~ schema['description'] ~ ')' if schema.get('description') else '' }}
    {%- endif %}
{%- endmacro %}
{%- macro hybridlink_tools() %}
    {{- 'Call tools as <tool_call>{"name": ..., "arguments": {...}}</tool_call>:' }}
    {%- for tool in tools if tool %}
        {%- set function = tool.get('function', tool) %}
        {%- set schema = function.get('parameters') or {} %}
        {{- '\\n' ~ function['name'] ~ '(' }}
        {%- if schema.keys() | select('in', ['$defs', '$ref', 'definitions', 'anyOf', 'oneOf', 'allOf']) | list %}
            {{- schema | tojson }}
        {%- else %}
            {%- for name, value in (schema.get('properties') or {}).items() %}
                {{- name ~ ('' if name in (schema.get('required') or []) else '?') ~ ': ' ~ hybridlink_type(value) }}
                {{- '' if loop.last else ', ' }}
            {%- endfor %}
        {%- endif %}
        {{- ') ' ~ function['description'] if function.get('description') else ')' }}
    {%- endfor %}
{%- endmacro %}
{%- set hybridlink = namespace(messages=[], parts=[]) %}
{%- for message in messages %}
    {%- set content = message.get('content') or '' %}
    {%- if message['role'] == 'tool' %}
        {%- set content = content | string | replace('<tool_', '&lt;tool_') | replace('</tool_', '&lt;/tool_') %}
        {%- set content = '<tool_response>' ~ content ~ '</tool_response>' %}
    {%- elif message.get('tool_calls') and content[-1:] == '\\n' %}
        {%- set content = content[:-1] %}
    {%- endif %}
    {%- set hybridlink.parts = hybridlink.parts + ([content] if content else []) %}
    {%- for call in message.get('tool_calls') or [] %}
        {%- set function = call.get('function', call) %}
        {%- set given = function['arguments'] if function['arguments'] is string else function['arguments'] | tojson %}
        {%- set text = '<tool_call>{"name": ' ~ function['name'] | tojson ~ ', "arguments": ' ~ given %}
        {%- set hybridlink.parts = hybridlink.parts + [text ~ '}</tool_call>'] %}
    {%- endfor %}
    {%- if message['role'] != 'tool' or loop.last or loop.nextitem['role'] != 'tool' %}
        {%- set role = 'user' if message['role'] == 'tool' else message['role'] %}
        {%- set plain = {'role': role, 'content': hybridlink.parts | join('\\n')} %}
        {%- set hybridlink.messages = hybridlink.messages + [plain] %}
        {%- set hybridlink.parts = [] %}
    {%- endif %}
{%- endfor %}
{%- set messages = hybridlink.messages %}
{%- if tools %}
    {%- set has_system = messages[0]['role'] == 'system' %}
    {%- set system = (messages[0]['content'] ~ '\\n\\n' if has_system else '') ~ hybridlink_tools() %}
    {%- set messages = [{'role': 'system', 'content': system}] + (messages[1:] if has_system else messages) %}
{%- endif %}
{%- set tools = none %}
"""
# The renderer writes this for a tokenizer without a template.
_PLAIN = """\
{%- for message in messages %}
    {{- ('' if message['role'] == 'system' else message['role'].title() + ': ') + message['content'] + '\\n' }}
{%- endfor %}
{{- 'Assistant:\\n' if add_generation_prompt else '' }}"""


def with_system_prompt(
    renderer: Renderer, system: str | None, tool_calls: bool = False, densities: Sequence[int] = ()
) -> Any:
    """Return the template under which `apply_chat_template` gives the prompt that the renderer gives.

    `tool_calls` adds the chat format's default syntax. With `densities`, the template takes `density=`.
    """
    own = renderer.tokenizer.chat_template
    preamble = _DEFAULT.replace("PROMPT", ascii(system)) if system else ""  # A string literal stays text.
    if densities:
        preamble += _DENSITY.replace("LINE", ascii(DENSITY_LINE)).replace("DENSITIES", str([*densities]))
    if tool_calls:
        preamble += _TOOL_CALLS
    if not own:
        preamble += "{{- bos_token }}" * renderer.starts_with_bos()
    elif not renderer.has_system_role():
        preamble += _INTO_FIRST_TURN
    start = _START + preamble + _END
    if tool_calls and isinstance(own, dict):  # Passing tools would select another template.
        own = own["default"]
    return {name: start + text for name, text in own.items()} if isinstance(own, dict) else start + (own or _PLAIN)


def without_system_prompt(template: Any) -> Any:
    """Remove our preamble. HybridLink takes the system prompt from the agent config or from the user."""
    if isinstance(template, dict):
        return {name: without_system_prompt(text) for name, text in template.items()}
    if not (template and template.startswith(_START)):
        return template
    own = template.partition(_END)[2]
    return None if own == _PLAIN else own
