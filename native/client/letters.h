// The letters of the fields. kcache/clients/native/fields.py says what each holds.

#pragma once

enum { FUNCTION = 'f', ADDRESSES = 'a', FOLDER = 'c', NOT_UNDERSTOOD = 'y', OPTION = 'o' };
enum { SOURCE = 's', NAME = 'n', HEADER = 'h', HEADER_NAME = 'i', EXPRESSION = 'e' };
enum { KIND = 'k', DATA = 'd', STAMP = 't' };

enum { STATUS = 'S', WARNINGS = 'W', LOWERED_NAME = 'E', NEVER_ANSWERED = '-' };
enum { CUBIN = 'C', PTX = 'P', LTO_IR = 'I', LOG = 'L', ERROR_LOG = 'R' };
