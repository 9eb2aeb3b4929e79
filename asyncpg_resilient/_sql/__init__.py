"""SQL text: lexing, quoting and templates. Nothing here does I/O."""
