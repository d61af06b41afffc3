#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include <troupe/engine/rollout/page_pool.hpp>
#include <troupe/io/error.hpp>

namespace troupe {

PagePool::PagePool(CacheSize size) : free_(size.pages), free_slots_(size.states), slots_(size.states) {
  // Low pages go first and the last freed next, so that the cache touches no more memory than it needs.
  std::iota(free_.rbegin(), free_.rend(), 0);
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

bool PagePool::has_room(const PageList& list, std::int64_t tokens) const {
  return pages_for(tokens) - std::ssize(list.pages) <= free_pages() &&
         (!has_states() || list.slot != no_state || free_slots() > 0);
}

void PagePool::grow(PageList& list, std::int64_t tokens) {
  ensure(has_room(list, tokens), "pages and slots are freed before they are taken");
  if (has_states() && list.slot == no_state) {
    list.slot = free_slots_.back();
    free_slots_.pop_back();
  }
  while (std::ssize(list.pages) < pages_for(tokens)) {
    const std::int32_t page = free_.back();
    free_.pop_back();
    if (page == std::ssize(pages_)) pages_.emplace_back();
    pages_.at(page).holders = 1;
    list.pages.push_back(page);
  }
}

void PagePool::release(PageList& list) {
  for (const std::int32_t page : std::views::reverse(list.pages)) {
    if (--pages_[page].holders > 0) continue;
    if (const auto offer = std::exchange(pages_[page].offer, std::nullopt)) offers_.erase(*offer);
    if (pages_[page].snapshot != no_state) drop_snapshot(pages_[page]);
    free_.push_back(page);
  }
  if (list.slot != no_state) free_slots_.push_back(list.slot);
  list = {};
}

void PagePool::drop_snapshot(Page& page) {
  free_slots_.push_back(std::exchange(page.snapshot, no_state));
  --snapshots_;
}

void PagePool::drop_inner_snapshots(const PageList& list, const std::function<bool(std::int32_t slot)>& is_needed) {
  bool is_first = true;
  for (const std::int32_t page : list.pages) {
    const std::int32_t slot = pages_[page].snapshot;
    if (slot != no_state && !std::exchange(is_first, false) && !is_needed(slot)) drop_snapshot(pages_[page]);
  }
}

PagePool::Key PagePool::key_of(const PageList& list, std::span<const std::int32_t> prompt, std::int64_t index) {
  Key key{index == 0 ? -1 : list.pages[index - 1], {}};
  std::ranges::copy(prompt.subspan(index * page_tokens, page_tokens), key.second.begin());
  return key;
}

PageList PagePool::start_prompt(std::span<const std::int32_t> prompt) {
  PageList list{.generation = generation_};
  for (std::int64_t end = page_tokens; end < std::ssize(prompt); end += page_tokens) {
    const auto offer = offers_.find(key_of(list, prompt, std::ssize(list.pages)));
    if (offer == offers_.end()) break;
    list.pages.push_back(offer->second);
    if (has_states() && pages_[offer->second].snapshot == no_state) continue;
    list.tokens = end;
    list.latest_slot = pages_[offer->second].snapshot;
  }
  list.pages.resize(pages_for(list.tokens));
  for (const std::int32_t page : list.pages) ++pages_[page].holders;
  return list;
}

void PagePool::offer(PageList& list, std::span<const std::int32_t> prompt, std::int64_t old_tokens) {
  if (list.generation != generation_ || list.tokens == old_tokens) return;
  if (has_states()) {
    // Snapshots take at most a quarter of the slots, and never the two that the oldest sequence needs to go on.
    if (list.tokens != list.fork || 4 * snapshots_ >= slots_ - 2) return;
    pages_[list.pages[list.tokens / page_tokens - 1]].snapshot = std::exchange(list.slot, no_state);
    ++snapshots_;
    old_tokens = 0;
  }
  for (std::int64_t index = old_tokens / page_tokens; index < list.tokens / page_tokens; ++index) {
    const auto offer = offers_.try_emplace(key_of(list, prompt, index), list.pages[index]).first;
    // An equal page of another prompt has led to no snapshot that this one could use, so it gives way.
    if (has_states()) pages_[std::exchange(offer->second, list.pages[index])].offer.reset();
    pages_[offer->second].offer = offer;
  }
}

void PagePool::start_generation() {
  for (const std::int32_t page : std::views::values(offers_)) pages_[page].offer.reset();
  offers_.clear();
  ++generation_;
}

}  // namespace troupe
