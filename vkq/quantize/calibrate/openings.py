"""Openings of the default calibration text, which the model goes on from.

A model wrote them for vkq. They only set a kind of text and a subject.
"""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from vkq.text.tokenizer import Tokenizer

_REFERENCE = (
    "The Treaty of Nerchinsk, signed in 1689, was",
    "The grey heron (Ardea cinerea) is a",
    "Valparaíso is a port city in",
    "Clara Schumann (1819–1896) was a German",
    "In chemistry, a catalyst is",
    "The Mali Empire reached its greatest extent under",
    "Type 2 diabetes is a condition in which",
    "Tokyo Story is a 1953 film directed by",
    "The Forth Bridge was built between 1882 and",
    "Saturn's largest moon, Titan, was discovered",
    "Cricket was first played in",
    "The Mekong rises on the Tibetan Plateau and",
)
_NEWS = (
    "NAIROBI — Heavy rain closed roads across",
    "Shares fell 3.2% on Tuesday after the central bank",
    "With two minutes left in the semi-final,",
    "The city council voted 7 to 2 last night to",
    "Researchers in Oslo said on Friday that",
    "Her third album, released in March, is",
    "Turnout in Sunday's election was",
    "A court in Manila has ruled that",
    "Archaeologists digging near Izmir have found",
    "The company, which employs 4,800 people in",
    "He died on Monday at the age of 91. Born in",
    "Wheat farmers expect a smaller harvest, as",
)
_STORIES = (
    "The ferry was late again, and Ines",
    '"You never told me about the house," he said.',
    "Chapter 4\n\nBy the time we reached the pass,",
    "When I was nine, my grandmother",
    "The inspector turned the key over in her hand.",
    "Long ago, in a village by a salt lake, there lived",
    "Three hundred days out from Earth, the ship",
    "My dear sister,\n\nI write to you from",
    "We spent our first week in Lisbon",
    "Nobody in the office noticed when",
    "so i finally tried it last weekend and honestly",
    "The king had no heir, and",
)
_CODE = (
    'import csv\nimport sys\n\n\ndef load_rows(path):\n    """',
    "#include <stdio.h>\n#include <stdlib.h>\n\nstruct node {\n",
    "export async function fetchUser(id) {\n  const",
    "SELECT customers.name, SUM(orders.total)\nFROM",
    "public class Inventory {\n    private final",
    "#!/bin/bash\n# Backs up the database.\n",
    "use std::collections::HashMap;\n\nfn",
    '<!DOCTYPE html>\n<html lang="en">\n<head>\n',
    "class Matrix:\n    def __init__(self,",
    '{\n  "name": "',
    "Theorem. Every bounded sequence has a convergent subsequence.\n\nProof.",
    "Solve $3x^2 - 5x + 2 = 0$. First,",
)
_OTHER_PROSE = (
    "Abstract. We study the effect of",
    "1. Definitions. In this Agreement,",
    "Ingredients\n\n- 400 g",
    "Philosophers have long disagreed about whether",
    "Before you replace the filter, switch off",
    "Inflation hurts savers because",
    "La ville de Lyon est connue pour",
    "El cambio climático afecta a",
    "Die Geschichte der Eisenbahn begann",
    "长江是中国最长的河流，",
    "Вчера вечером мы долго говорили о",
    "日本の四季について、",
)
_QUESTIONS = (
    "What caused the French Revolution?",
    "How do vaccines work?",
    "Compare renting a home with buying one.",
    "Who was Ibn Battuta, and where did he travel?",
    "A train covers 210 km in 2.5 hours. What is its speed? Show each step.",
    "I can't sleep before exams. What should I do?",
    "What is the difference between TCP and UDP?",
    "Tell me about the music of Brazil.",
    "Is it ever right to break a promise?",
    "¿Qué puedo visitar en Sevilla en dos días?",
    "Why do earthquakes happen in Japan?",
    "Explain the rules of basketball to a child.",
)
_TASKS = (
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write an email that asks my landlord to repair the heating.",
    "Plan a week of cheap vegetarian dinners, as a table.",
    "Write a short story about a lighthouse keeper.",
    "Summarize the plot of Hamlet.",
    "Find the bug: for (let i = 0; i <= items.length; i++) total += items[i];",
    "Translate into German, and explain the grammar: We missed the last bus.",
    "List five planets as JSON, with their diameters.",
    "Write a poem about the first snow.",
    "Draft a product description for a folding bicycle.",
    "Prove that the sum of two odd numbers is even.",
    "Act as an interviewer for a nursing job, and give model answers.",
)
# An odd number of kinds, so that every other chunk still has them all.
_KINDS = _REFERENCE, _QUESTIONS, _NEWS, _CODE, _STORIES, _TASKS, _OTHER_PROSE


def openings(tokenizer: Tokenizer, random: np.random.Generator) -> Iterator[list[int]]:
    """Token ids without end, of each kind in turn. Requests are put in the chat template."""
    shuffled = [cycle(random.permutation(kind).tolist()) for kind in _KINDS]
    for kind, texts in cycle(zip(_KINDS, shuffled, strict=True)):
        if kind in (_QUESTIONS, _TASKS) and tokenizer.has_chat_template:
            yield tokenizer.encode_chat([{"role": "user", "content": next(texts)}])
        else:
            ids = tokenizer.encode_piece(next(texts))
            yield ids if tokenizer.bos_id is None else [tokenizer.bos_id, *ids]
