gpuwitness_module(workloads _leaves module.cpp hash.cpp mix_block.cpp table.cpp)
