ARITHMETIC: str
REAL: str
SINGLE: str
FOLDS: str
ROW_OPS: str
KERNELS: str

def run(kernel: int, packed: bytes, elements: int, threads: int) -> None: ...
def chain(packed: bytes, threads: int) -> None: ...
