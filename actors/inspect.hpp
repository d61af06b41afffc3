#pragma once

#include <string>

#include <caf/error.hpp>
#include <caf/sec.hpp>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// CAF sees each message as one string of bytes: its own serializer garbles NaN and never finishes an infinity.
/// Within a process nothing is serialized.
template <class Inspector, wire::Struct Message>
Inspector::result_type inspect(Inspector& inspector, Message& message) {
  std::string bytes;
  if constexpr (Inspector::reads_state) {
    bytes = wire::encode(message);
    return inspector(bytes);
  } else {
    if (caf::error error = inspector(bytes)) return error;
    try {
      message = wire::decode<Message>(bytes);
    } catch (const Error& error) {
      return caf::make_error(caf::sec::invalid_argument, std::string(error.what()));
    }
    return caf::none;
  }
}

}  // namespace troupe
