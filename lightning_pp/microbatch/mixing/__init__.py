"""Find the calls of a step that mix samples, also where a batch and its parts happen to agree."""
