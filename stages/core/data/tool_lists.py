"""Writes a tool in one way, in tuning and in every server, however a request spells it.

llama-server fills in a missing description and drops keys such as `strict`. vLLM fills in nulls.
Ollama sorts a tool's properties, and orders the keys of each as `ORDER` does. So tuning rewrites
tools with `canonical`, and an export's template does the same in Jinja.
"""

import re
from typing import Any

Tool = dict[str, Any]

ORDER = ["anyOf", "type", "items", "description", "enum", "properties", "required"]
_IGNORED = ["title", "$schema", "additionalProperties"]  # They tell a model nothing.
_PLAIN_JSON = r"\s*\|\s*tojson\b(\(ensure_ascii=[Ff]alse\))?(?!\s*\()"

# The statements below are one to a line. Jinja, llama.cpp and GenAI can all run them.
FILLED_IN = """
    if tools
        set filled = namespace(tools=[])
        for tool in tools
            set given = tool.function if tool.function else tool
            set entry = {'name': given.name, 'description': given.description if given.description else '', 'parameters': given.parameters if given.parameters else {} }
            set filled.tools = filled.tools + [{'type': 'function', 'function': entry}]
        endfor
        set tools = filled.tools
    endif
"""  # noqa: E501
# A template may also name a call `tool`, so `tool_json` leaves what has arguments as it is.
# Only Jinja's `dictsort` ignores case, and only it takes the argument that stops that.
_BY_KEY = "(%(of)s | dictsort(true)) if ({'a': 0, 'B': 0} | dictsort)[0][0] == 'a' else (%(of)s | dictsort)"  # noqa: E501
MACROS = f"""
    macro any_json(value, schemas)
        set parts = namespace(texts=[])
        if value is mapping
            set pairs = {_BY_KEY % {"of": "value"}}
            for name, item in pairs
                set text = schema_json(item) if schemas else any_json(item, false)
                set parts.texts = parts.texts + [(name | tojson) ~ ': ' ~ text]
            endfor
            print '{{' ~ (parts.texts | join(', ')) ~ '}}'
        elif value is iterable and value is not string
            for item in value
                set text = schema_json(item) if schemas else any_json(item, false)
                set parts.texts = parts.texts + [text]
            endfor
            print '[' ~ (parts.texts | join(', ')) ~ ']'
        else
            print value | tojson
        endif
    endmacro
    macro schema_json(schema)
        if schema is mapping
            set parts = namespace(texts=[])
            for key in {ORDER}
                if key in schema and (schema[key] or (key == 'properties' and schema[key] is mapping))
                    set text = any_json(schema[key], key in ['anyOf', 'properties'])
                    set parts.texts = parts.texts + ['"' ~ key ~ '": ' ~ text]
                endif
            endfor
            set pairs = {_BY_KEY % {"of": "schema"}}
            for name, item in pairs
                if name not in {ORDER + _IGNORED} and item is not none
                    set parts.texts = parts.texts + [(name | tojson) ~ ': ' ~ any_json(item, false)]
                endif
            endfor
            print '{{' ~ (parts.texts | join(', ')) ~ '}}'
        else
            print any_json(schema, false)
        endif
    endmacro
    macro tool_json(tool)
        if tool is not mapping or 'arguments' in (tool.function if tool.function else tool)
            print tool | tojson
        elif tool.function
            print '{{"type": "function", "function": ' ~ tool_json(tool.function) ~ '}}'
        else
            print '{{"name": ' ~ (tool.name | tojson) ~ ', "description": ' ~ (tool.description | tojson)
            print ', "parameters": ' ~ schema_json(tool.parameters) ~ '}}'
        endif
    endmacro
    macro list_json(listed)
        set parts = namespace(texts=[])
        for tool in listed
            set parts.texts = parts.texts + [tool_json(tool)]
        endfor
        print '[' ~ (parts.texts | join(', ')) ~ ']'
    endmacro
"""  # noqa: E501


def canonical(tool: Tool, template: str) -> Tool:
    """Returns the tool as the export of `template` will see it, or write it.

    Jinja cannot reorder a mapping. So the schema stays as it is for a template that takes it apart.
    """
    given = tool.get("function") or tool
    schema = given.get("parameters") or {}
    if not takes_tools(template) or with_macros(template) != template:
        schema = _schema(schema)
    function = {"name": given.get("name"), "description": given.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": schema}}


def takes_tools(template: str) -> bool:
    """Whether the template lists tools itself."""
    return bool(re.search(r"\btools\b", template))


def with_macros(template: str) -> str:
    """Returns the template with a macro in each place where it writes tools as plain JSON."""
    template = re.sub(rf"(?<![\w.])tools{_PLAIN_JSON}", "list_json(tools)", template)
    for name in set(re.findall(r"\bfor\s+(\w+)\s+in\s+tools\b", template)):
        template = re.sub(
            rf"(?<![\w.])({name}(\.function)?){_PLAIN_JSON}", r"tool_json(\1)", template
        )
    return template


def _schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return _sorted(schema)
    usual = [
        key for key in ORDER if schema.get(key) or (key, schema.get(key)) == ("properties", {})
    ]
    others = sorted(key for key in schema.keys() - {*ORDER, *_IGNORED} if schema[key] is not None)
    return {key: _sorted(schema[key], key in ("anyOf", "properties")) for key in usual + others}


def _sorted(value: Any, holds_schemas: bool = False) -> Any:
    inner = _schema if holds_schemas else _sorted
    if isinstance(value, dict):
        return {key: inner(value[key]) for key in sorted(value)}
    return list(map(inner, value)) if isinstance(value, list) else value
