"""Records that were made elsewhere, read by someone who trusts their signer."""

from signers import signer_of

import gpuwitness


def verify_stored(path):
    return gpuwitness.verify(path, key=signer_of(path), allow_simulated=True)
