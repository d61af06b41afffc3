// troupe-parquet FILE [COLUMN...] prints a Parquet, Arrow or CSV file as JSON Lines, for io/formats/parquet.cpp.
//
// If columns are named, the others are not read, and are null. CSV finds its header by them instead, and has the number
// of its line before each row. The last line is empty, or else says what went wrong.

#include <cstdio>
#include <span>

#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>

#include "csv.hpp"
#include "values.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

// With these sizes, memory use depends on neither the file nor its row groups.
constexpr std::int64_t batch_rows = 256, buffer_bytes = 65536;

void check(const arrow::Status& status) {
  if (!status.ok()) throw Error("{}", status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

std::unique_ptr<parquet::arrow::FileReader> open_file(const std::string& path) {
  parquet::ReaderProperties file;
  file.enable_buffered_stream();
  file.set_buffer_size(buffer_bytes);
  file.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties batches;
  batches.set_batch_size(batch_rows);
  batches.set_pre_buffer(false);
  batches.set_arrow_extensions_enabled(true);
  parquet::arrow::FileReaderBuilder builder;
  check(builder.OpenFile(path, false, file));
  return checked(builder.properties(batches)->Build());
}

bool is_wanted(const std::string& column, std::span<char*> names) {
  return names.empty() || std::ranges::any_of(names, [&](char* name) { return same_name(name, column); });
}

struct Selection {
  std::vector<int> leaves;
  /// These are the members for the columns that are left out, each with a comma behind it.
  std::string others;
};

Selection select(const parquet::SchemaDescriptor& schema, std::span<char*> names) {
  Selection selection;
  for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
    const parquet::schema::Node* column = schema.GetColumnRoot(leaf);
    if (is_wanted(column->name(), names)) {
      selection.leaves.push_back(leaf);
    } else if (leaf == 0 || schema.GetColumnRoot(leaf - 1) != column) {
      append_quoted(selection.others, column->name());
      selection.others += ":null,";
    }
  }
  return selection.leaves.empty() && !names.empty() ? select(schema, {}) : selection;
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size()) std::_Exit(1);
}

/// `others` are the members for the columns that are left out.
void print_batch(const arrow::RecordBatch& batch, const std::string& others) {
  check(batch.ValidateFull());
  const arrow::ArrayVector& columns = batch.columns();
  std::string line;
  for (std::int64_t row = 0; row < batch.num_rows(); ++row) {
    line.assign(1, '{').append(others);
    for (int column = 0; column < batch.num_columns(); ++column) {
      if (column > 0) line += ',';
      append_quoted(line, batch.column_name(column));
      append_value(line += ':', *columns[column], row);
    }
    print(line += "}\n");
  }
}

void print_parquet(const std::string& path, std::span<char*> names) {
  const auto file = open_file(path);
  const Selection selection = select(*file->parquet_reader()->metadata()->schema(), names);
  for (int group = 0; group < file->num_row_groups(); ++group) {
    const auto batches = checked(file->GetRecordBatchReader({group}, selection.leaves));
    while (const auto batch = checked(batches->Next())) print_batch(*batch, selection.others);
  }
}

void print_columns(const arrow::RecordBatch& batch, std::span<char*> names) {
  std::vector<int> wanted;
  std::string others;
  for (int column = 0; column < batch.num_columns(); ++column) {
    if (is_wanted(batch.column_name(column), names)) {
      wanted.push_back(column);
    } else {
      append_quoted(others, batch.column_name(column));
      others += ":null,";
    }
  }
  wanted.empty() ? print_batch(batch, "") : print_batch(*checked(batch.SelectColumns(wanted)), others);
}

void print_rows(const std::string& path, std::span<char*> names) {
  if (is_csv(path)) {
    return read_csv(path, {{names.begin(), names.end()}},
                    [](std::string_view object, RowPlace place) { print(fmt::format("{} {}\n", place.line, object)); });
  }
  const auto file = checked(arrow::io::ReadableFile::Open(path));
  const auto bytes_at = [&](std::int64_t offset, std::int64_t count) {
    return checked(file->ReadAt(std::max<std::int64_t>(0, offset), count))->ToString();
  };
  const std::string start = bytes_at(0, 4);
  if (start == "PAR1") return print_parquet(path, names);
  if (start == "ARRO") {
    const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file));
    for (int i = 0; i < reader->num_record_batches(); ++i) print_columns(*checked(reader->ReadRecordBatch(i)), names);
    return;
  }
  // Arrow takes a stream that was cut between two batches for a whole one.
  if (bytes_at(checked(file->GetSize()) - 8, 8) != std::string("\xFF\xFF\xFF\xFF\0\0\0\0", 8))
    throw Error("its end is missing");
  check(file->Seek(0));
  const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(file));
  while (const auto batch = checked(reader->Next())) print_columns(*batch, names);
}

}  // namespace
}  // namespace troupe

int main(int argc, char** argv) {
  using namespace troupe;
  static char buffer[buffer_bytes];
  std::setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
  try {
    if (argc < 2) throw Error("usage: troupe-parquet FILE [COLUMN...]");
    arrow::util::InitializeUTF8();
    print_rows(argv[1], std::span(argv, argc).subspan(2));
    print("\n");
    return 0;
  } catch (const std::exception& error) {
    std::string line;
    append_quoted(line, to_valid_utf8(error.what()));
    print(line + '\n');
    return 2;
  }
}
