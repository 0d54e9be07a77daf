// The scheduler through the Service interface. The oracle is `generate` on an engine of its own, cold and alone.
#include "engine/scheduler.h"

#include <atomic>
#include <cmath>
#include <map>
#include <set>

#include "engine/generate.h"
#include "engine/jobs.h"
#include "engine/scheduling/memory.h"
#include "engine/scheduling/pacer.h"
#include "models/forward.h"
#include "models/tiny_model.h"

namespace nibble {
namespace {

using Tokens = std::vector<int32_t>;
using Answers = std::vector<std::shared_ptr<Answer>>;

const Sampling kLively = {.temperature = 1, .top_k = 100, .repetition_penalty = 1.2F, .presence_penalty = 1, .seed = 7};
// Rewards repeats, so that drafts copied from the answer so far are often right and often wrong.
const Sampling kRepetitive = {.temperature = 0.7F, .presence_penalty = -5, .seed = 3};

Tokens text(int length, uint64_t seed) {
  Tokens tokens(length);
  for (int at = 0; at < length; ++at) tokens[at] = static_cast<int32_t>(random_bits(seed, at) % 256);
  return tokens;
}

Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

struct Pass {
  RowKind kind;
  int rows;
};

// A tiny model on a device, and one way of decoding.
struct Subject {
  const Model& model;
  Device device;
  bool run_ahead;
  bool speculates;

  bool recurrent() const { return model.config().attention_interval > 1; }
  // What a cache hit may fall short of a shared prefix by, at most.
  int slack() const { return device == Device::kCuda && recurrent() ? 128 + 63 : 63; }

  EngineOptions options(ServingCapacity serving = {}) const {
    if (!serving.host_bytes) serving.host_bytes = 0;
    if (serving.jobs == 0) serving.jobs = 8;
    return {
        .device = device,
        .backend = {.threads = 1},
        .capacity = {.serving = serving},
        .draft = speculates ? DraftOptions{.kind = DraftKind::kNgram, .block_size = 6, .fixed = true} : DraftOptions{},
        .run_ahead = run_ahead};
  }

  std::unique_ptr<Service> service(const ServingCapacity& serving = {}, const SchedulerOptions& scheduling = {}) const {
    return make_scheduler(Engine(model, options(serving)), scheduling);
  }

  Engine& plain_engine() const {
    if (!plain) plain.emplace(model, EngineOptions{.device = device, .backend = {.threads = 1}});
    return *plain;
  }

  Tokens expected(const Job& job) const {
    Sequence sequence = plain_engine().start();
    return generate(plain_engine(), sequence, {job.prompt, job.sampling, job.max_tokens, job.stop_tokens}).tokens;
  }

  mutable std::optional<Engine> plain;
};

enum class Variety { kOne, kFamilies, kWays, kAll };

// The hybrid model runs ahead, and for more variety also speculates or does neither; likewise the dense one.
void on_every_device(Variety variety, const std::function<void(const Subject&)>& test) {
  const auto on = [&](Device device) {
    static const Model kHybrid(random_checkpoint(tiny_metadata("qwen35")));
    static const Model kDense(random_checkpoint(tiny_metadata("llama")));
    const auto run = [&](const std::string& subject, const Model& model, bool run_ahead, bool speculates) {
      CAPTURE(subject);
      test({model, device, run_ahead, speculates});
    };
    run("hybrid, running ahead", kHybrid, true, false);
    if (variety == Variety::kWays || variety == Variety::kAll) {
      run("hybrid, speculating", kHybrid, true, true);
      run("hybrid, step by step", kHybrid, false, false);
    }
    if (variety == Variety::kFamilies || variety == Variety::kAll) run("dense, speculating", kDense, false, true);
  };
  SUBCASE("cpu") { on(Device::kCpu); }
  SUBCASE("cuda") {
    if (has_gpu()) return on(Device::kCuda);
    MESSAGE("skipped on cuda: no usable GPU");
  }
}

Answers submit_together(Service& service, const std::vector<Job>& jobs) {
  const Pause pause(service);
  Answers answers;
  for (const Job& job : jobs) answers.push_back(submit(service, job));
  return answers;
}

void check_together(const Subject& subject, Service& service, const std::vector<Job>& jobs) {
  const Answers answers = submit_together(service, jobs);
  for (const auto& answer : answers) answer->wait();  // Two threads must not launch kernels at once.
  for (size_t index = 0; index < jobs.size(); ++index) {
    CAPTURE(index);
    CHECK(answers[index]->tokens == subject.expected(jobs[index]));
  }
}

// A chat whose prompts end in a header of three tokens.
struct Conversation {
  Tokens history;
  std::vector<int> turn_ends;

  Conversation& add(const Tokens& turn) {
    history = history + turn;
    turn_ends.push_back(static_cast<int>(history.size()));
    return *this;
  }
  Job job(int max_tokens = 8) const {
    return {.prompt = history + Tokens{1, 2, 3}, .turn_ends = turn_ends, .sampling = kLively, .max_tokens = max_tokens};
  }
};

TEST_CASE("a job's tokens are the same alone, among seven others and repeated from the cache (F2, F3, F6)") {
  on_every_device(Variety::kAll, [](const Subject& subject) {
    std::vector<Job> jobs;
    for (int index = 0; index < 8; ++index) {
      const Sampling sampling = index % 3 == 0 ? kRepetitive : index % 3 == 1 ? kLively : Sampling{};
      jobs.push_back(
          {.prompt = text(index == 0 ? 330 : 20 * index, index), .sampling = sampling, .max_tokens = 70 - 8 * index});
    }
    const Tokens expected = subject.expected(jobs[0]);
    CHECK(ask(*subject.service(), jobs[0])->tokens == expected);

    const auto service = subject.service();
    check_together(subject, *service, jobs);
    const ServiceStatistics statistics = service->statistics();
    CHECK(statistics.decode_spans > 3 * statistics.decode_steps);

    const auto repeated = ask(*service, jobs[0]);
    CHECK(repeated->tokens == expected);
    CHECK(repeated->progress.cached_tokens == 320);
    CHECK((repeated->progress.accepted_tokens > 0) == subject.speculates);
    CHECK((repeated->progress.drafted_tokens > repeated->progress.accepted_tokens) == subject.speculates);
  });
}

TEST_CASE("every batch size and every remainder of a page computes correctly (F1)") {
  on_every_device(Variety::kOne, [](const Subject& subject) {
    std::vector<Job> narrowing;  // One ends at each step.
    std::vector<Job> remainders;
    for (int index = 0; index < kMaxDecodeRows; ++index) {
      narrowing.push_back({.prompt = text(1 + index % 5, index), .sampling = kLively, .max_tokens = 2 + index});
      // Greedy, since noise would decide so few tokens by itself.
      remainders.push_back({.prompt = text(kPageTokens + 1 + index, 1), .max_tokens = 2});
    }
    EngineOptions options = subject.options({.jobs = kMaxDecodeRows, .snapshots = 1});
    std::set<int> widths;
    options.observer = [&](const Program&, RowKind kind, std::span<const OpRecord> records) {
      if (kind == RowKind::kDecode) widths.insert(records.front().rows);
    };
    check_together(subject, *make_scheduler(Engine(subject.model, options)), narrowing);
    CHECK(widths.size() == kMaxDecodeRows);
    check_together(subject, *make_scheduler(Engine(subject.model, options)), remainders);
  });
}

TEST_CASE("a follow-up computes only what is new, from committed tokens alone (F4, F5)") {
  on_every_device(Variety::kAll, [](const Subject& subject) {
    const auto service = subject.service();
    for (const int length : {5, 100}) {
      // The listener ends the answer, so a step ahead or accepted drafts are left over.
      const Job first = {.prompt = text(length, length), .sampling = kRepetitive};
      const auto answer = std::make_shared<Answer>();
      answer->after_token = [](const Answer& so_far) { return so_far.tokens.size() < 29; };
      submit(*service, first, answer)->wait();
      const Job second = {.prompt = first.prompt + answer->tokens + text(40, 2), .sampling = kLively, .max_tokens = 12};
      const auto follow_up = ask(*service, second);
      CHECK(follow_up->progress.cached_tokens == length + 28);
      CHECK(ask(*service, second)->tokens == follow_up->tokens);

      Engine& engine = subject.plain_engine();
      Sequence sequence = engine.start();
      generate(engine, sequence, {first.prompt, first.sampling, 29});
      CHECK(follow_up->tokens == generate(engine, sequence, {second.prompt, second.sampling, 12}).tokens);
    }
  });
}

TEST_CASE("a history that comes back without its reasoning resumes at the last turn, with a cold run's tokens (F4)") {
  on_every_device(Variety::kFamilies, [](const Subject& subject) {
    const auto service = subject.service();
    Conversation chat;
    chat.add(text(270, 1));
    for (int turn = 0; turn < 3; ++turn) {
      const int known = turn == 0 ? 0 : chat.turn_ends[chat.turn_ends.size() - 2];
      const auto answer = ask(*service, chat.add(text(50, 10 + turn)).job());
      CHECK(answer->tokens == subject.expected(chat.job()));
      CHECK(answer->progress.cached_tokens >= known - subject.slack());
      chat.add(text(30, 20 + turn));
    }
  });
}

TEST_CASE("conversations share their system prompt, with or without turn ends (F8)") {
  on_every_device(Variety::kFamilies, [](const Subject& subject) {
    const auto chat = [](int number) { return Conversation().add(text(270, 1)).add(text(90, 2 + number)).job(); };
    const auto service = subject.service();
    ask(*service, chat(0));
    const auto second = ask(*service, chat(1));
    CHECK(second->progress.cached_tokens == 256);
    CHECK(second->tokens == subject.expected(chat(1)));

    // Without a hint, a recurrent model learns of the branch from the second prompt.
    const auto raw = [](int number) { return Job{.prompt = text(270, 9) + text(90, number), .max_tokens = 2}; };
    ask(*service, raw(0));
    CHECK(ask(*service, raw(1))->progress.cached_tokens == (subject.recurrent() ? 0 : 256));
    CHECK(ask(*service, raw(2))->progress.cached_tokens == 256);

    const auto fresh = subject.service();
    check_together(subject, *fresh, {raw(0), raw(1), raw(2)});
    CHECK(fresh->statistics().cached_tokens == 2 * 256);
  });
}

TEST_CASE("a prompt that shares only the start of a very long one resumes at a spare snapshot") {
  Metadata metadata = tiny_metadata("qwen35");
  metadata.set("qwen35.context_length", 8192);
  metadata.set("qwen35.block_count", 1);
  const Model model(random_checkpoint(metadata));
  const auto service = Subject{model, Device::kCpu}.service();
  ask(*service, {.prompt = text(4400, 1), .max_tokens = 1});
  CHECK(ask(*service, {.prompt = text(4200, 1) + text(9, 2), .max_tokens = 1})->progress.cached_tokens == 4096);
}

TEST_CASE("a prompt that stopped inside a page is resumed at that page's start, where a cold run is cut (F7)") {
  on_every_device(Variety::kFamilies, [](const Subject& subject) {
    const auto service = subject.service();
    ask(*service, {.prompt = text(270, 1), .max_tokens = 0});
    CHECK(ask(*service, {.prompt = text(300, 1), .max_tokens = 1})->progress.cached_tokens == 256);
  });
}

TEST_CASE("the defaults fit whatever memory there is, and what is asked for is kept (F20)") {
  Metadata metadata = tiny_metadata("qwen35");
  metadata.set("qwen35.context_length", 1 << 18);
  const Model model(random_checkpoint(metadata));
  const Program program = record_forward(model.checkpoint(), model.config(), model.real_token_count()).program;
  const auto backend = make_backend(Device::kCpu, {.threads = 1});
  const Limits single = choose_limits(*backend, program, 1 << 18, {.context = 1 << 18});
  for (int64_t bytes = 32 << 20; bytes < int64_t{1} << 36; bytes *= 3) {
    CAPTURE(bytes);
    const Limits limits = scheduling::share_memory(*backend, program, single, {.serving = ServingCapacity{}}, bytes);
    CHECK(backend->plan(program, limits).total_bytes() <= bytes);
    CHECK(limits.pages * kPageTokens > limits.context);
    CHECK(limits.slots > limits.spans);
    // A position takes 1 KiB, a default context two thirds of the pages, and a CPU half of the memory.
    CHECK((limits.spans == 8 && limits.context == 1 << 18) == (bytes > 3 * 1024 << 18));
  }
  const Capacity asked = {.context = 1 << 18, .serving = ServingCapacity{.jobs = 3, .snapshots = 0}};
  const Limits limits = scheduling::share_memory(*backend, program, single, asked, 1 << 20);
  CHECK(std::tuple(limits.context, limits.spans, limits.slots) == std::tuple(1 << 18, 3, 3));
  const Capacity too_few_pages = {.context = 512, .serving = ServingCapacity{.pool_tokens = 256}};
  CHECK_THROWS_AS(choose_limits(*backend, program, 512, too_few_pages), InvalidInput);
}

TEST_CASE("the cache can be turned off for a job or altogether") {
  on_every_device(Variety::kOne, [](const Subject& subject) {
    Job job = {.prompt = text(270, 1), .max_tokens = 2, .use_cache = false};
    const auto service = subject.service();
    ask(*service, job);
    CHECK(service->statistics().cache_entries == 0);
    ask(*service, {.prompt = job.prompt, .max_tokens = 0});
    CHECK(ask(*service, job)->progress.cached_tokens == 0);
    job.use_cache = true;
    CHECK(ask(*service, job)->progress.cached_tokens == 256);

    const auto without = subject.service({.snapshots = 0});
    ask(*without, job);
    CHECK(ask(*without, job)->progress.cached_tokens == 0);
  });
}

TEST_CASE("side requests and subagents do not evict the main conversation") {
  on_every_device(Variety::kFamilies, [](const Subject& subject) {
    const auto service = subject.service({.jobs = 2, .pool_tokens = 1024, .snapshots = 4});
    Conversation main;
    main.add(text(400, 1));
    ask(*service, main.job());
    for (int side = 0; side < 8; ++side) {
      Conversation agent;
      for (int turn = 0; turn < 2; ++turn) {
        const Job job = agent.add(text(66, 100 + 2 * side + turn)).job(2);
        agent.add(Tokens{1, 2, 3} + ask(*service, job)->tokens);
      }
    }
    CHECK(ask(*service, main.add(text(20, 2)).job())->progress.cached_tokens == 384);
  });
}

TEST_CASE("what leaves the device comes back from host memory, or not at all (F6, F7)") {
  on_every_device(Variety::kFamilies, [](const Subject& subject) {
    if (subject.device == Device::kCuda) {
      MESSAGE("skipped on cuda: these prompts are too short to be moved");
      return;
    }
    const auto job = [](int number) {
      return Job{.prompt = text(70, 0) + text(130, 1 + number), .sampling = kLively, .max_tokens = 6};
    };
    for (const int64_t host_bytes : {0, 64 << 20}) {
      const auto service = subject.service({.jobs = 1, .pool_tokens = 256, .snapshots = 1, .host_bytes = host_bytes});
      for (int round = 0; round < 2; ++round) {
        for (int number = 0; number < 3; ++number) {
          const auto answer = ask(*service, job(number));
          CHECK(answer->tokens == subject.expected(job(number)));
          CHECK((answer->progress.cached_tokens == 192) == (round == 1 && host_bytes > 0));
        }
      }
    }
  });
}

TEST_CASE("a sequence continues exactly after a trip through host memory") {
  on_every_device(Variety::kOne, [](const Subject& subject) {
    Engine engine(subject.model, subject.options({.host_bytes = 64 << 20}));
    const Request first = {.prompt = text(150, 1), .sampling = kLively, .max_tokens = 20};
    Sequence original = engine.start();
    const Request second = {first.prompt + generate(engine, original, first).tokens, kLively, 20};
    const Sequence moved = engine.fork(original, original.length(), Tier::kHost, original, 0);
    Sequence back = engine.fork(moved, moved.length(), Tier::kDevice, original, 1);
    const Tokens expected = generate(engine, original, second).tokens;
    const Generation continued = generate(engine, back, second);
    CHECK(continued.reused_tokens == moved.length());
    CHECK(continued.tokens == expected);
  });
}

TEST_CASE("output ends at the first stop, even inside an accepted block (F14)") {
  on_every_device(Variety::kWays, [](const Subject& subject) {
    const auto service = subject.service();
    const Job whole = {.prompt = text(10, 1), .sampling = kRepetitive, .max_tokens = 24};
    const Tokens expected = subject.expected(whole);
    for (int count = 0; count < whole.max_tokens; ++count) {
      CAPTURE(count);
      const auto check = [&](const Answer& answer, Finish finish, int length) {
        CHECK(answer.wait().finish == finish);
        CHECK(answer.tokens == Tokens(expected.begin(), expected.begin() + length));
        CHECK(answer.progress.generated_tokens == length);
      };
      Job limited = whole;
      limited.max_tokens = count;
      check(*submit(*service, limited), Finish::kMaxTokens, count);

      const auto listener = std::make_shared<Answer>();
      listener->after_token = [count](const Answer& so_far) { return std::ssize(so_far.tokens) <= count; };
      check(*submit(*service, whole, listener), Finish::kListener, count + 1);

      if (std::ranges::find(expected, expected[count]) != expected.begin() + count) continue;
      Job stopped = whole;
      stopped.stop_tokens = {expected[count]};
      check(*submit(*service, stopped), Finish::kStopToken, count + 1);
    }
    CHECK((service->statistics().draft_rounds > 0) == subject.speculates);
  });
}

TEST_CASE("steering binds from its first token, wherever that falls in a block (F16)") {
  std::map<std::pair<Device, int>, Tokens> first_seen;
  on_every_device(Variety::kWays, [&](const Subject& subject) {
    const Job free = {.prompt = text(10, 1), .sampling = kRepetitive, .max_tokens = 44};
    const Tokens unsteered = subject.expected(free);
    const std::vector<int> free_tokens = {0, 1, 14, 15, 16, 17, 18};
    std::vector<Job> jobs(free_tokens.size() + 1, free);
    for (size_t index = 0; index < free_tokens.size(); ++index)
      jobs[index].steering = std::make_shared<CountingSteering>(free_tokens[index]);
    const auto service = subject.service();
    const Answers answers = submit_together(*service, jobs);
    CHECK(answers.back()->wait().tokens == unsteered);
    for (size_t index = 0; index < free_tokens.size(); ++index) {
      const Tokens& tokens = answers[index]->wait().tokens;
      REQUIRE(std::ssize(tokens) == free.max_tokens);
      const auto forced = tokens.begin() + free_tokens[index];
      CHECK(std::equal(tokens.begin(), forced, unsteered.begin()));
      CHECK(*forced == CountingSteering::kForced);
      CHECK(std::adjacent_find(forced, tokens.end(), std::not_fn(CountingSteering::follows)) == tokens.end());
      CHECK(first_seen.emplace(std::pair(subject.device, free_tokens[index]), tokens).first->second == tokens);
    }
    CHECK((answers[0]->progress.accepted_tokens > 0) == subject.speculates);
  });
}

TEST_CASE("logprobs are those of the model's own logits") {
  on_every_device(Variety::kWays, [](const Subject& subject) {
    const Job job = {
        .prompt = text(10, 1), .sampling = kRepetitive, .max_tokens = 24, .logprobs = true, .likeliest = 3};
    const auto service = subject.service();
    const Answers answers =
        submit_together(*service, {{.prompt = text(7, 2), .sampling = kRepetitive, .max_tokens = 24}, job});
    const Answer& answer = answers.back()->wait();
    Engine& engine = subject.plain_engine();
    Sequence sequence = engine.start();
    prefill(engine, sequence, job.prompt);
    for (size_t index = 0; index < answer.tokens.size(); ++index) {
      const std::vector<float> logits = engine.logits(1);
      double mass = 0;
      for (const double logit : logits) mass += std::exp(logit);
      CHECK(answer.logprobs[index] == doctest::Approx(logits[answer.tokens[index]] - std::log(mass)).epsilon(1e-5));
      REQUIRE(answer.likeliest[index].size() == 3);
      CHECK(answer.likeliest[index][0].id == std::ranges::max_element(logits) - logits.begin());
      engine.submit_decode(sequence, {&answer.tokens[index], 1});
      engine.drain();
      sequence.keep({&answer.tokens[index], 1});
    }
  });
}

TEST_CASE("a cancelled job ends alone, whether queued, in prefill or decoding (F7, F18)") {
  on_every_device(Variety::kAll, [](const Subject& subject) {
    const Job bystander = {.prompt = text(20, 1), .sampling = kLively, .max_tokens = 30};
    const Job long_prompt = {.prompt = text(300, 2), .sampling = kLively, .max_tokens = 5};
    EngineOptions options = subject.options({.jobs = 3});
    options.capacity.chunk_rows = kPageTokens;
    const auto service = make_scheduler(Engine(subject.model, options));
    const auto prefilling = std::make_shared<Answer>();
    const auto decoding = std::make_shared<Answer>();
    std::promise<void> in_prefill, in_answer, cancelled_prefill, cancelled_answer;
    prefilling->after_progress = [&](const JobProgress& progress) {
      if (progress.processed_tokens != 128) return;
      in_prefill.set_value();
      cancelled_prefill.get_future().wait();
    };
    decoding->after_token = [&](const Answer& so_far) {
      if (so_far.tokens.size() != 60) return true;
      in_answer.set_value();
      cancelled_answer.get_future().wait();
      return true;
    };
    std::shared_ptr<Answer> spared, queued;
    {
      const Pause pause(*service);
      spared = submit(*service, bystander);
      submit(*service, long_prompt, prefilling);
      submit(*service, {.prompt = text(20, 3), .sampling = kLively}, decoding);
      queued = submit(*service, bystander);
    }
    in_prefill.get_future().wait();
    service->cancel(queued->id);
    service->cancel(prefilling->id);
    cancelled_prefill.set_value();
    in_answer.get_future().wait();
    service->cancel(decoding->id);
    cancelled_answer.set_value();

    for (const auto& answer : {queued, prefilling, decoding}) CHECK(answer->wait().finish == Finish::kCancelled);
    CHECK(queued->reports.empty());
    CHECK(prefilling->progress.processed_tokens == 128);
    CHECK(decoding->tokens.size() < 60 + 6);
    CHECK(spared->wait().tokens == subject.expected(bystander));
    CHECK(service->statistics().running_jobs + service->statistics().waiting_jobs == 0);

    const auto retry = ask(*service, long_prompt);
    CHECK(retry->progress.cached_tokens >= 128);
    CHECK(retry->tokens == subject.expected(long_prompt));
  });
}

TEST_CASE("jobs that together outgrow the pages wait, and keep their tokens (F20)") {
  on_every_device(Variety::kAll, [](const Subject& subject) {
    const auto service = subject.service({.jobs = 4, .pool_tokens = 192, .snapshots = 2});
    REQUIRE(service->limits().context == 192);
    std::vector<Job> jobs(5, {.sampling = kRepetitive, .max_tokens = 70});
    for (int index = 0; index < 5; ++index) jobs[index].prompt = text(30 + 20 * index, index);
    check_together(subject, *service, jobs);

    for (const int length : {185, 192}) {
      const auto answer = ask(*service, {.prompt = text(length, 9)});
      CHECK(answer->finish == Finish::kContextFull);
      CHECK(std::ssize(answer->tokens) == 193 - length);
    }
    CHECK_THROWS_AS(ask(*service, {.prompt = text(193, 9)}), InvalidInput);
  });
}

TEST_CASE("a long prompt takes turns with a running answer, and short prompts share a pass") {
  on_every_device(Variety::kOne, [](const Subject& subject) {
    std::vector<Pass> passes;
    const std::vector<Job> jobs = {{.prompt = text(900, 1), .max_tokens = 1, .use_cache = false},
                                   {.prompt = text(10, 2), .max_tokens = 40},
                                   {.prompt = text(20, 3), .max_tokens = 1}};
    EngineOptions options = subject.options();
    options.capacity.chunk_rows = 512;
    options.observer = [&](const Program&, RowKind kind, std::span<const OpRecord> records) {
      passes.push_back({kind, records.front().rows});
    };
    check_together(subject, *make_scheduler(Engine(subject.model, options), {.stall_ms = 0}), jobs);
    CHECK(passes[1].rows == 10 + 20 + 448);
    for (size_t index = 2; index < 16; ++index) {
      CHECK(passes[index].kind == (index % 2 == 0 ? RowKind::kDecode : RowKind::kPrompt));
      CHECK(passes[index].rows == (index % 2 == 0 ? 1 : kPageTokens));
    }
  });
}

TEST_CASE("paced passes keep to their time at any depth, and come close to it") {
  constexpr double kPassMs = 80;
  for (const double doubling_depth : {20e3, 100e3, 1e9}) {
    const auto ms_of = [&](int rows, double depth) { return 8 + rows * 0.06 * (1 + depth / doubling_depth); };
    scheduling::Pacer pacer(kPassMs, 512);
    for (const int start : {0, 60000, 0}) {
      double ms = 0;
      for (int pass = 0, depth = start; pass < 6; ++pass) {
        const int rows = static_cast<int>(pacer.rows_at(depth));
        ms = ms_of(rows, depth + rows / 2.0);
        CHECK(ms < 1.12 * kPassMs);
        pacer.observe(rows, depth + rows / 2.0, ms);
        pacer.observe(1, depth, ms_of(1, depth));
        depth += rows;
      }
      CHECK(ms > 0.9 * kPassMs);
    }
  }
}

TEST_CASE("the queue is bounded, and destruction cancels what is left") {
  on_every_device(Variety::kOne, [](const Subject& subject) {
    auto service = subject.service({.jobs = 1}, {.queue = 2});
    const Job job = {.prompt = text(5, 1)};
    Answers answers;
    {
      const Pause pause(*service);
      answers = {submit(*service, job), submit(*service, job)};
      CHECK_THROWS_AS(submit(*service, job), QueueFull);
      CHECK(service->statistics().waiting_jobs == 2);
    }
    service.reset();
    CHECK(answers.back()->wait().finish == Finish::kCancelled);
  });
}

TEST_CASE("a listener's failure ends its own job, and the device's ends all") {
  on_every_device(Variety::kWays, [](const Subject& subject) {
    std::atomic<bool> broken = false;
    EngineOptions options = subject.options({.jobs = 2});
    options.observer = [&](const Program&, RowKind, std::span<const OpRecord>) {
      if (broken) throw DeviceError("fell off the bus");
    };
    const auto service = make_scheduler(Engine(subject.model, options));
    const Job job = {.prompt = text(5, 1), .max_tokens = 9};
    const auto throwing = std::make_shared<Answer>();
    throwing->after_token = [](const Answer&) -> bool { throw Error("no room"); };
    submit(*service, job, throwing);
    CHECK(ask(*service, job)->tokens == subject.expected(job));
    CHECK(throwing->wait().finish == Finish::kFailed);
    CHECK(throwing->failure == "no room");
    CHECK(service->healthy());

    Answers answers;
    {
      const Pause pause(*service);
      answers = {submit(*service, job), submit(*service, job), submit(*service, job)};
      broken = true;
    }
    for (const auto& answer : answers) CHECK(answer->wait().failure == "fell off the bus");
    CHECK(!service->healthy());
    CHECK_THROWS_AS(submit(*service, job), DeviceError);
  });
}

}  // namespace
}  // namespace nibble
