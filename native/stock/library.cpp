#include "stock/library.h"

int gw::thread_count = 1;

GW_KERNEL use_threads(gw::Int count) { gw::thread_count = int(count); }
