"""Records that were made elsewhere, read by someone who trusts their signer."""

import gpuwitness
from gpuwitness.evidence.record import open_record


def verify_stored(path):
    with open_record(path) as record:
        signer = record.signer
    return gpuwitness.verify(path, key=signer, allow_simulated=True)
