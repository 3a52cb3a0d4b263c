/* A batch's gradients, spread over threads. */
#pragma once

#include "contract/gradient.h"

void lk_cpu_differentiate(const lk_gradient *job);
