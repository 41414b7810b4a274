// The way to the desk: the Python process that decides what becomes of each call.

#pragma once

#include "fields.h"

// The answer has no fields if the desk can't be reached, or if what it said was damaged.
struct fields ask_desk(const struct fields *call);
