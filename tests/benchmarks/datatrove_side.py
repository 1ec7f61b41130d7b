"""datatrove on one worker, in its own environment: FOLDER TOKENIZER OUT ds|megatron. It does not shuffle."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer

folder, tokenizer, out, kind = sys.argv[1:]
settings = {"output_folder": out, "tokenizer_name_or_path": tokenizer, "eos_token": "<|endoftext|>"}
writer = (
    DocumentTokenizer(**settings, shuffle_documents=False) if kind == "ds" else MegatronDocumentTokenizer(**settings)
)
LocalPipelineExecutor([JsonlReader(folder), writer], logging_dir=f"{out}-logs").run()
