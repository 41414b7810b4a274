// The tags of the fields. kcache/clients/native/fields.py says what each holds.

#pragma once

enum { FUNCTION = 'f', ADDRESSES = 'a', FOLDER = 'c', PROCESS = 'p', ENVIRONMENT = 'v' };
enum { NOT_UNDERSTOOD = 'y', SECONDS_LOST = 'z', OPTION = 'o' };
enum { SOURCE = 's', NAME = 'n', HEADER = 'h', HEADER_NAME = 'i', EXPRESSION = 'e' };
enum { LINK = 'l', CHAIN = 'x', IS_LIVE = 'g', KIND = 'k', DATA = 'd', FILE_DATA = 't' };

enum { STATUS = 'S', WARNINGS = 'W', STDOUT = 'O', STDERR = 'D', SECONDS_SAVED = 'Z' };
enum { LOWERED_NAME = 'E', NEXT_CHAIN = 'X', SEND_ALL = 'A', NEVER_ANSWERED = '-' };
enum { CUBIN = 'C', PTX = 'P', LTO_IR = 'I', LOG = 'L', ERROR_LOG = 'R' };
