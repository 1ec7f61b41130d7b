"""Local tasks for lm-eval, made up from a seed."""

import json
import random

import yaml

PEOPLE = "Ada", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo"
PLACES = "kitchen", "garden", "library", "station", "market", "harbour", "school", "forest"
THINGS = "key", "letter", "apple", "lamp", "map", "coin", "book", "hat"
ACCURACY = {"aggregation": "mean", "higher_is_better": True}
KINDS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", **ACCURACY}, {"metric": "acc_norm", **ACCURACY}],
    },
    "complete": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "], **ACCURACY}, {"metric": "chrf"}],
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
}


def question(chance, facts):
    people, places = chance.sample(PEOPLE, facts), chance.sample(PLACES, 4)
    where = {person: chance.choice(places) for person in people}
    story = " ".join(f"{person} took the {chance.choice(THINGS)} to the {where[person]}." for person in people)
    asked = chance.choice(people)
    return {
        "question": f"{story}\nQuestion: Where did {asked} go?\nAnswer:",
        "choices": [f"{asked} went to the {place}" for place in places],
        "label": places.index(where[asked]),
    }


def write_task(folder, kind, documents=8, facts=(1, 3), **settings):
    """Returns the task's YAML file. Its name is its kind."""
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(kind)
    lines = (json.dumps(question(chance, chance.randint(*facts))) + "\n" for _ in range(documents))
    (folder / f"{kind}.jsonl").write_text("".join(lines))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / f"{kind}.jsonl")}}}
    task = {"task": kind, **source, "test_split": "test", "doc_to_text": "{{question}}", **KINDS[kind], **settings}
    (folder / f"{kind}.yaml").write_text(yaml.safe_dump(task))
    return folder / f"{kind}.yaml"
