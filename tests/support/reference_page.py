"""`just reference`: writes docs/reference.md, with types from the schema, and defaults and meanings from conf/."""

import re
import typing
from pathlib import Path

from pydantic import TypeAdapter

from diloco_cli.cli.config.catalogue import ADDED_GROUPS, PACKAGED, default_options, description, option_files
from diloco_cli.launch.rehearsal import Rehearsal
from diloco_cli.models.decoder import DecoderConfig
from diloco_cli.models.gemma3 import Gemma3Config
from diloco_cli.spec.run import RunSpec

PAGE = Path(__file__).parents[2] / "docs/reference.md"
HEAD = """# Config reference

`just reference` writes this page from the schema and from [conf/](../conf). A key that the default option lacks names
an option that has it, as does a default that differs by optimizer. `???` has to be set."""
LINE = re.compile(r"( *)(\w+):(?: (?! #))?(.*?)(?:  # (.*))?")
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
MOST_TYPICAL = "text", "tiny_llama"  # after the default, these options explain the keys that they share with others
UNTYPED_IN_THE_SPEC = {"model": Gemma3Config | DecoderConfig, "rehearse": Rehearsal}
NOUNS = {"string": "text", "array": "list", "object": "mapping", "boolean": "true, false"}


def settings_in(file, group=None):
    """Each key's value as it is written, and the comment beside it or, inside a section, above it."""
    text = file.read_text()
    path, above, found = [] if group is None or "@package _global_" in text else [group], [], {}
    depth = len(path)
    for line in text.splitlines():
        if line.startswith(" ") and line.lstrip().startswith("#"):
            above.append(line.lstrip("# "))
        elif match := LINE.fullmatch(line):
            indent, key, value, comment = match.groups()
            path[depth + len(indent) // 2 :] = [key]
            found[".".join(path)], above = (value, comment or " ".join(above)), []
    return found


def kinds(schema):
    if options := schema.get("anyOf"):
        return [kind for each in options for kind in kinds(each)]
    if values := schema.get("enum") or [schema[key] for key in ["const"] if key in schema]:
        return [str(each).lower() for each in values]
    bounds = [f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if key in schema]
    bounds += [
        f"{sign} {schema[key]:,}"
        for key, sign in zip(("ge", "gt", "le", "lt"), BOUNDS.values(), strict=True)
        if key in schema
    ]
    return [" ".join([NOUNS.get(kind := schema.get("type", "object"), kind), " and ".join(bounds)]).strip()]


def types_of(name, annotation):
    """By key, over all the classes that a section may have."""
    whole, found = TypeAdapter(annotation).json_schema(), {}

    def walk(key, schema):
        if "$ref" in schema:
            walk(key, whole["$defs"][schema["$ref"].rpartition("/")[2]])
        elif key == name and "anyOf" in schema:
            for each in schema["anyOf"]:
                walk(key, each)
        elif "properties" in schema:
            for field, each in schema["properties"].items():
                walk(f"{key}.{field}", each)
        else:
            found[key] = list(dict.fromkeys([*found.get(key, ()), *kinds(schema)]))

    walk(name, whole)
    return found


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(re.sub(r"<\S+>", r"`\g<0>`", cell).replace("|", r"\|") for cell in line) + " |"
        for line in lines
    )


def section(name, files, default):
    types = (
        types_of(name, typing.get_type_hints(RunSpec, include_extras=True)[name])
        if name in RunSpec.model_fields
        else {}
    )
    types |= types_of(name, UNTYPED_IN_THE_SPEC[name]) if name in UNTYPED_IN_THE_SPEC else {}
    in_order = sorted(files, key=lambda option: (option != default, option not in MOST_TYPICAL))
    sources = {option: settings_in(files[option], name) for option in in_order}
    rows = []
    for key, allowed in types.items():
        stated = [(option, *each[key]) for option, each in (sources or {None: TOP}).items() if key in each]
        if stated and not (files and key == f"{name}.name"):
            option, value, _ = stated[0]
            meaning = next((comment for *_, comment in stated if comment), "")
            value = (f"`{value}`" if value else "see the file") + (
                f" ({option})" if default and option != default else ""
            )
            if name == "optimizer":
                value += "".join(f", `{other}` ({each})" for each, other, _ in stated if other != stated[0][1])
            rows.append([f"`{key}`", ", ".join(allowed), value, meaning])
    options = [
        [f"`{option}`" + " (default)" * (option == default), description(file)] for option, file in files.items()
    ]
    parts = [f"## {'+' * (name in ADDED_GROUPS)}{name}"]
    parts += [table(["Option", "What it is"], options)] if options else []
    return "\n\n".join(parts + ([table(["Key", "Takes", "Default", "Meaning"], rows)] if rows else []))


TOP = settings_in(PACKAGED / "config.yaml")


def page():
    groups, defaults = option_files(None), default_options()
    sections = (
        section(name, groups.get(name, {}), defaults.get(name)) for name in [*RunSpec.model_fields, *ADDED_GROUPS]
    )
    return "\n\n".join([HEAD, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
