"""Reading and writing the files of models, tokenizers and drafters."""
