/* Refusing the bad arguments of a call, on any device. */
#pragma once

#include "common/errors.h"
#include "common/request.h"

bool lk_shape_is_valid(const lk_rows *rows);
/* On the CPU, it also makes room in the samplers for the tokens that the request records. */
lk_status lk_check_request(lk_call *call, const lk_request *request);
