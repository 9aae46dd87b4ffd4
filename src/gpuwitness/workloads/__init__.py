"""What a card is asked to compute: a folder each, and one line in `registry.NAMES`.

| In a folder | Holds | Gives |
|---|---|---|
| `spec.py` | its parameters, and a leaf on the CPU | `SAMPLED`, each version of it as a `sampled.Sampled` |
| `card.py` | its requests on a card | `FEATURE`, which takes the device |
| `simulated.py` | its requests on a simulated card | `FEATURE`, which takes a `simulation.Card` |
| `layout.py` | what those must agree on | |
| `NAME.cu` | its kernels | |

All but `spec.py` and `simulated.py` are sent to a host, and so keep to Python 3.9's standard library.
"""
