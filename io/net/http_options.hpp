#pragma once

#include <string>

#include <curl/curl.h>

/// HttpClient and HttpPool share these helpers.
namespace troupe {

/// Initializes libcurl. Returns false if it cannot be used.
inline bool start_libcurl() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  return started == CURLE_OK;
}

/// Sets the options that all requests have, and returns libcurl's first refusal, if any. `ca_bundle` and `token` may be
/// empty.
inline CURLcode set_common_options(CURL* handle, const std::string& url, const std::string& ca_bundle,
                                   const std::string& token) {
  CURLcode code = CURLE_OK;
  const auto set = [&](CURLoption option, auto value) {
    if (code == CURLE_OK) code = curl_easy_setopt(handle, option, value);
  };
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_USERAGENT, "troupe");
  set(CURLOPT_NOSIGNAL, 1L);
  if (!ca_bundle.empty()) set(CURLOPT_CAINFO, ca_bundle.c_str());
  if (!token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  // The URL is set last, so that after a refusal the request fails.
  set(CURLOPT_URL, url.c_str());
  return code;
}

}  // namespace troupe
