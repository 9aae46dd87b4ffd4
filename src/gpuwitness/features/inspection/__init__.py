"""inspect: what a script would do on a card, learned from a run in which nothing large is computed."""

from gpuwitness.features import Feature

FEATURE = Feature(commands={"inspect": "cli:inspect"}, public={"inspect": "run:inspect"})
