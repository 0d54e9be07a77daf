// Decides which files of a repository a name means.
#include "io/hub.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <optional>
#include <vector>

#include "core/strings.h"
#include "io/file.h"
#include "io/hub_repository.h"
#include "io/safetensors.h"

namespace nibble {
namespace {

constexpr size_t kMaxWordLetters = 96;
constexpr char kDefaultQuant[] = "Q4_K_M";
constexpr std::string_view kPartSuffix = "-00001-of-00002.gguf";
constexpr char kConfig[] = "config.json";
constexpr char kTokenizer[] = "tokenizer.json";
constexpr const char* kSmallFiles[] = {kConfig,    "generation_config.json", "hf_quant_config.json",
                                       kTokenizer, "tokenizer_config.json",  "chat_template.jinja"};

bool is_name_word(std::string_view word) {
  const auto plain = [](unsigned char letter) { return std::isalnum(letter) || letter == '_'; };
  return !word.empty() && word.size() <= kMaxWordLetters && plain(word.front()) && plain(word.back()) &&
         word.find("--") == std::string::npos && word.find("..") == std::string::npos &&
         std::ranges::all_of(word, [&](char letter) { return plain(letter) || letter == '-' || letter == '.'; });
}

// How many parts a GGUF file's name says that its model has, or 0 if it does not end as a part's does.
int part_count(const std::string& path) {
  if (path.size() <= kPartSuffix.size()) return 0;
  const std::string suffix = lower_case(path.substr(path.size() - kPartSuffix.size()));
  const auto fits = [](unsigned char letter, unsigned char example) {
    return std::isdigit(example) ? std::isdigit(letter) != 0 : letter == example;
  };
  return std::ranges::equal(suffix, kPartSuffix, fits) ? std::atoi(&suffix[suffix.rfind('-') + 1]) : 0;
}

// The GGUF models of a revision: each one's path without its part's number, and all its parts.
std::map<std::string, std::vector<std::string>> gguf_models(const HubRevision& revision) {
  std::map<std::string, std::vector<std::string>> models;
  for (const auto& [path, file] : revision.files) {
    if (!lower_case(path).ends_with(".gguf")) continue;
    const std::string model = part_count(path) > 0 ? path.substr(0, path.size() - kPartSuffix.size()) + ".gguf" : path;
    models[model].push_back(path);
  }
  return models;
}

// Vision towers, separate MTP blocks and importance matrices lie beside models, with the same types in their names.
bool is_accessory(const std::string& path) {
  const std::string name = lower_case(path.substr(path.rfind('/') + 1));
  return name.find("mmproj") != std::string::npos || name.starts_with("mtp-") || name.starts_with("imatrix") ||
         name.ends_with("imatrix.gguf");
}

// F16 is not in BF16, nor Q2_K in Q2_K_L.
bool mentions(const std::string& path, const std::string& quant) {
  const std::string text = "/" + lower_case(path) + "/";
  const std::string word = lower_case(quant);
  for (size_t at = text.find(word, 1); at != std::string::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if (text.find_first_of("-./_", at - 1) == at - 1 && text.find_first_of("-./", end) == end) return true;
  }
  return false;
}

std::vector<std::string> choose_gguf(const HubRevision& revision, const std::string& quant) {
  auto models = gguf_models(revision);
  if (models.contains(quant)) return models[quant];
  std::erase_if(models, [](const auto& model) { return is_accessory(model.first); });
  if (models.empty()) {
    throw InvalidInput("the repository has no {}GGUF file",
                       quant.empty() ? "config.json with safetensors, and no " : "");
  }
  if (quant.empty() && models.size() == 1) return models.begin()->second;
  auto matches = models;
  std::erase_if(matches,
                [&](const auto& model) { return !mentions(model.first, quant.empty() ? kDefaultQuant : quant); });
  if (matches.size() == 1) return matches.begin()->second;
  std::string choices;
  for (const auto& [path, parts] : matches.empty() ? models : matches) choices += (choices.empty() ? "" : ", ") + path;
  throw InvalidInput("put the type or the name of one of these files after a colon: {}", choices);
}

// Calls `need` on each of the model's files, which must then be in the snapshot, and returns the model's path there.
std::string collect(const HubRevision& revision, const std::string& snapshot, const std::string& quant,
                    const std::function<void(const std::string&)>& need) {
  const auto listed = [&](const std::string& path) { return revision.files.contains(path); };
  const auto require = [&](const std::string& path) {
    if (!listed(path)) throw InvalidInput("the repository lacks {:?}", path);
    need(path);
  };
  if (!quant.empty() || !listed(kConfig) || !(listed(kSafetensorsSingle) || listed(kSafetensorsIndex))) {
    const std::vector<std::string> parts = choose_gguf(revision, quant);
    if (part_count(parts.front()) > std::ssize(parts)) {
      throw InvalidInput("the repository lacks a part of {}", parts.front());
    }
    std::ranges::for_each(parts, need);
    return snapshot + "/" + parts.front();
  }
  for (const char* path : kSmallFiles) {
    if (listed(path)) need(path);
  }
  if (listed(kSafetensorsSingle)) {
    need(kSafetensorsSingle);
  } else {
    need(kSafetensorsIndex);
    std::ranges::for_each(safetensors_shards(snapshot + "/" + kSafetensorsIndex), require);
  }
  return snapshot;
}

std::optional<std::string> find_in_cache(const HubRepository& repository, const std::string& quant, bool offline) {
  HubRevision revision = repository.cached_revision();
  const bool listed = !revision.files.empty();
  if (!listed || offline) revision = repository.downloaded_revision();
  const std::string snapshot = repository.snapshot(revision);
  try {
    std::string path = collect(revision, snapshot, quant, [&](const std::string& file) {
      if (!is_file(snapshot + "/" + file)) throw InvalidInput("{} is not in the cache", file);
    });
    // Without a listing, a folder that lacks a tokenizer was probably fetched for its weights alone.
    if (listed || offline || path != snapshot || revision.files.contains(kTokenizer)) return path;
    return std::nullopt;
  } catch (const InvalidInput&) {
    return std::nullopt;
  }
}

}  // namespace

bool is_hub_name(std::string_view name) {
  const std::string_view repository = name.substr(0, name.find(':'));
  const size_t slash = repository.find('/');
  const bool names_file = name.ends_with(".gguf") || name.ends_with(".safetensors") || name.ends_with(".json");
  return slash != std::string::npos && is_name_word(repository.substr(0, slash)) &&
         is_name_word(repository.substr(slash + 1)) && (repository != name || !names_file);
}

std::string fetch_from_hub(const std::string& name, const HubOptions& options, const Progress& progress,
                           const std::function<void(const std::string&)>& check_config) {
  if (!is_hub_name(name)) throw InvalidInput("{:?} is not of the form OWNER/REPO or OWNER/REPO:QUANT", name);
  const size_t colon = name.find(':');
  const std::string quant = colon == std::string::npos ? "" : name.substr(colon + 1);
  const HubRepository repository(name.substr(0, colon), options);
  if (std::optional<std::string> path = find_in_cache(repository, quant, options.offline)) return *std::move(path);
  if (options.offline) {
    throw InvalidInput("{} is neither a path nor whole in the cache {}, and HF_HUB_OFFLINE is set", name,
                       options.cache);
  }

  HubRevision revision;
  try {
    revision = repository.latest_revision();
  } catch (const Error& error) {
    throw InvalidInput("{} is neither a path nor in the cache, and the hub did not provide it: {}", name, error.what());
  }
  const std::string snapshot = repository.snapshot(revision);
  std::string path = naming(name, [&] {
    return collect(revision, snapshot, quant, [&](const std::string& file) {
      repository.download(revision, file, progress);
      if (file == kConfig) check_config(snapshot + "/" + file);
    });
  });
  repository.remember(revision);  // Last, so that a failure leaves the revision before it in use.
  return path;
}

}  // namespace nibble
