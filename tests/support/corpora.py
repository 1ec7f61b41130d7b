"""Small corpora and tokenizers, made on the spot."""

import os

import tokenizers

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import sample_of_corpus
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.order import DataOrder
from diloco_cli.data.preparation import cache
from diloco_cli.data.shards import TokenShards
from support.specs import make_spec

DOCUMENTS = [
    f"Document {number}: " + "el árbol da sombra, y el río suena.\n" * (number % 7 + 1) for number in range(300)
]


def saved(folder, content, name="text.txt"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def text_data(*paths, **settings):
    settings = {"cache": f"{os.environ['XDG_CACHE_HOME']}/diloco/data"} | settings
    return make_spec("data=text", "data.paths=x").data.model_copy(update={"paths": tuple(map(str, paths)), **settings})


def provided(*paths, **settings):
    data = with_absolute_paths(text_data(*paths, **settings))
    return cache.provide(data, cache.tokenizer_of(data), vocab_size=2**32, seq_len=16)


def counts_of(*paths, **settings):
    return provided(*paths, **settings).training[0].manifest.counts


def corpus_of(*paths, seq_len=16, **settings):
    return Corpus(provided(*paths, **settings)[0], seq_len)


def order_of(corpus, seed=0):
    return DataOrder(corpus, make_spec().model_copy(update={"seed": seed}))


def sample_of(corpus, tokens=10**9, held_out=True):
    return sample_of_corpus(corpus, tokens, held_out).tokens


def tokens_of(*paths, **settings):
    (folder,) = provided(*paths, **settings)[0].prepared
    shards = TokenShards(folder)
    return shards.read(0, shards.tokens).tolist()


def trained_tokenizer(path, specials=("<|endoftext|>",)):
    """Byte-level BPE, as GPT-2's is."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(DOCUMENTS, vocab_size=300, special_tokens=list(specials), show_progress=False)
    tokenizer.save(str(path))
    return tokenizers.Tokenizer.from_file(str(path))
