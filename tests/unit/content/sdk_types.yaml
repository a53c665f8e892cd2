# What the `model` rule does with each name in the official SDKs' request types. test_sdk_types.py checks it.
#
# judged: what the reader finds. MODEL, URL, DOMAIN and STORED_ID are kinds of operation. Other words are hosted tools.
# passed: the types and fields that choose no model, run no hosted tool, fetch no URL and load nothing stored. A name
#   that is judged elsewhere is here if some place only records it, as a citation does its `url`.
anthropic:
  judged:
    <advisor_20260301>: advisor
    <code_execution_20250522>: code_execution
    <code_execution_20250825>: code_execution
    <code_execution_20260120>: code_execution
    <code_execution_20260521>: code_execution
    <mcp_toolset>: mcp
    <tool_search_tool_bm25>: tool_search_tool_bm25
    <tool_search_tool_bm25_20251119>: tool_search_tool_bm25
    <tool_search_tool_regex>: tool_search_tool_regex
    <tool_search_tool_regex_20251119>: tool_search_tool_regex
    <web_fetch_20250910>: open_web web_fetch
    <web_fetch_20260209>: open_web web_fetch
    <web_fetch_20260309>: open_web web_fetch
    <web_fetch_20260318>: open_web web_fetch
    <web_search_20250305>: web_search
    <web_search_20260209>: web_search
    <web_search_20260318>: web_search
    advisor.model: MODEL
    anthropic.skill_id: STORED_ID
    bash_code_execution_output.file_id: STORED_ID
    code_execution_output.file_id: STORED_ID
    container.id: STORED_ID
    container_upload.file_id: STORED_ID
    continue.previous_message_id: STORED_ID
    fallbacks.model: MODEL
    file.file_id: STORED_ID
    from.model: MODEL
    request.container: STORED_ID code_execution
    request.fallbacks: MODEL
    request.mcp_servers: mcp
    request.model: MODEL
    to.model: MODEL
    url.url: URL
    web_fetch.allowed_domains: DOMAIN
  passed: >
    <adaptive> <advisor_redacted_result> <advisor_result> <advisor_tool_result> <advisor_tool_result_error> <all>
    <anthropic> <any> <approximate> <auto> <base64> <bash_20241022> <bash_20250124> <bash_code_execution_output>
    <bash_code_execution_result> <bash_code_execution_tool_result> <bash_code_execution_tool_result_error>
    <between_tools> <billing_policy> <browser_state> <browser_toolset_20260801> <char_location>
    <clear_thinking_20251015> <clear_tool_uses_20250919> <code_execution_output> <code_execution_result>
    <code_execution_tool_result> <code_execution_tool_result_error> <compact_20260112> <compaction> <computer_20241022>
    <computer_20250124> <computer_20251124> <computer_toolset_20260801> <container_upload> <content>
    <content_block_location> <continue> <create> <custom> <direct> <disabled> <document> <download_completed>
    <download_failed> <download_started> <enabled> <encrypted_code_execution_result> <ephemeral> <except> <fallback>
    <file> <image> <input_tokens> <json_schema> <mcp_tool_listing> <mcp_tool_reference> <mcp_tool_result> <mcp_tool_use>
    <mcp_toolset_reference> <memory_20250818> <none> <object> <only> <page_location> <redacted_thinking> <search_result>
    <search_result_location> <server_tool_use> <summarize> <tab_opened> <text> <text_editor_20241022>
    <text_editor_20250124> <text_editor_20250429> <text_editor_20250728> <text_editor_code_execution_create_result>
    <text_editor_code_execution_str_replace_result> <text_editor_code_execution_tool_result>
    <text_editor_code_execution_tool_result_error> <text_editor_code_execution_view_result> <thinking> <thinking_turns>
    <tokens> <tool> <tool_addition> <tool_definition> <tool_reference> <tool_removal> <tool_result>
    <tool_search_tool_result> <tool_search_tool_result_error> <tool_search_tool_search_result> <tool_use> <tool_uses>
    <url> <wait_20261101> <web_fetch_result> <web_fetch_tool_result> <web_fetch_tool_result_error> <web_search_result>
    <web_search_result_location> <web_search_tool_result> <web_search_tool_result_error> active allowed_callers
    allowed_domains allowed_tools authorization_token betas bill_to billing_policy block_binding blocked_domains
    budget_tokens cache_control caching caller citations cited_text city clear_at clear_at_least clear_tool_inputs
    client_tool_results close_tab compaction configs content context context_management country cursor_position data
    default_config defer_loading definition description diagnostics disable_parallel_tool_use display display_height_px
    display_number display_width_px document_index document_title double_click download_id eager_input_streaming edits
    effort enable_zoom enabled encrypted_content encrypted_index encrypted_stdout end_block_index end_char_index
    end_page_number error error_code error_message exclude_tools fallback_credit_token file_type file_upload find
    form_input format from get_page_text hold_key hover id inference_geo input input_examples input_schema instructions
    is_error is_file_update javascript_exec keep key left_click left_click_drag left_mouse_down left_mouse_up lines
    list_tabs max_characters max_content_tokens max_tokens max_uses max_wait_seconds mcp_server_name media_type messages
    metadata middle_click mode mouse_move name navigate new_lines new_start new_tab num_lines old_lines old_start
    output_config oversized_image page_age path pause_after_compaction prefix_mismatch_behavior previous_message_id
    properties read_console read_network read_page region remaining required response_inclusion resumption retrieved_at
    return_code right_click role schema screenshot scroll scroll_to search_result_index server_name
    server_timeout_minutes server_tool_results service_tier signature size_bytes skills source speed start_block_index
    start_char_index start_line start_page_number state_changes status stderr stdout stop_reason stop_sequences stream
    strict switch_tab system tab_id tabs task_budget text thinking thread timezone title to token tool tool_changes
    tool_choice tool_configuration tool_id tool_name tool_references tool_use_id tools toolset_name total total_lines
    transformations trigger triple_click ttl type url url_sources use_cache user_id user_input user_location
    user_profile_id value version wait workspace_id zoom
openai:
  judged:
    <clock>: clock
    <code_interpreter>: code_interpreter
    <file_search>: file_search
    <image_generation>: image_generation
    <mcp>: mcp
    <programmatic_tool_calling>: programmatic_tool_calling
    <shell>: shell
    <tool_search>: tool_search
    <video_read>: video_read
    <web_search>: open_web web_search
    <web_search_2025_08_26>: open_web web_search
    <web_search_preview>: open_web web_search_preview
    <web_search_preview_2025_03_11>: open_web web_search_preview
    allowlist.allowed_domains: DOMAIN
    audio.audio_url: URL
    audio.id: STORED_ID
    auto.file_ids: STORED_ID
    auto.network_policy: open_web
    code_interpreter.container: STORED_ID
    code_interpreter_call.container_id: STORED_ID
    code_interpreter_call.id: STORED_ID
    computer_screenshot.file_id: STORED_ID
    computer_screenshot.image_url: URL
    container_auto.file_ids: STORED_ID
    container_auto.network_policy: open_web
    container_reference.container_id: STORED_ID
    conversation.id: STORED_ID
    file.file_id: STORED_ID
    file_search.vector_store_ids: STORED_ID
    file_search_call.id: STORED_ID
    filters.allowed_domains: DOMAIN
    frames.image_url: URL
    image_generation.model: MODEL
    image_generation_call.id: STORED_ID
    image_url.url: URL
    input_audio.audio_url: URL
    input_audio.file_id: STORED_ID
    input_file.file_id: STORED_ID
    input_file.file_url: URL
    input_image.file_id: STORED_ID
    input_image.image_url: URL
    input_image_mask.file_id: STORED_ID
    input_image_mask.image_url: URL
    input_video_reference.file_id: STORED_ID
    item_reference.id: STORED_ID
    mcp.connector_id: mcp_connector
    mcp.server_url: URL
    mcp.tunnel_id: mcp_connector
    moderation.model: MODEL
    reasoning.id: STORED_ID
    request.conversation: STORED_ID
    request.model: MODEL
    request.previous_response_id: STORED_ID
    request.prompt: prompt
    request.web_search_options: open_web
    skill_reference.skill_id: STORED_ID
    svg.model: MODEL
    video_metadata_call.file_id: STORED_ID
    video_read_call.file_id: STORED_ID
    voice.id: STORED_ID
    web_search_call.id: STORED_ID
  passed: >
    <additional_tools> <allowed_tools> <allowlist> <and> <apply_patch> <apply_patch_call> <apply_patch_call_output>
    <approximate> <audio/mp4> <audio/mpeg> <audio/ogg> <audio/pcm> <audio/wav> <audio/webm> <auto> <base64> <click>
    <clock_call> <clock_call_output> <code_interpreter_call> <compaction> <compaction_trigger> <computer>
    <computer_call> <computer_call_output> <computer_screenshot> <computer_use> <computer_use_preview>
    <configuration_update> <container_auto> <container_file_citation> <container_reference> <content> <create_file>
    <current_time_reminder> <custom> <custom_tool_call> <custom_tool_call_output> <delete_file> <direct> <disabled>
    <double_click> <drag> <eq> <exec> <exit> <file> <file_citation> <file_path> <file_search_call> <find_in_page>
    <function> <function_call> <function_call_output> <grammar> <gt> <gte> <http_error> <image> <image_generation_call>
    <image_result> <image_url> <in> <inline> <input_audio> <input_file> <input_image> <input_text>
    <input_video_reference> <item_reference> <json_object> <json_schema> <keypress> <local> <local_shell>
    <local_shell_call> <local_shell_call_output> <logs> <lt> <lte> <mcp_approval_request> <mcp_approval_response>
    <mcp_call> <mcp_list_tools> <mcp_protocol_error> <mcp_tool_execution_error> <message> <move> <namespace> <ne> <nin>
    <open_page> <or> <output_text> <program> <program_output> <reasoning> <reasoning_deadline> <reasoning_text>
    <refusal> <screenshot> <scroll> <search> <shell_call> <shell_call_output> <skill_reference> <summary_text> <text>
    <text_result> <timeout> <tool_search_call> <tool_search_output> <type> <update_file> <url> <url_citation>
    <video_metadata_call> <video_metadata_call_output> <video_read_call> <video_read_call_output> <wait>
    <web_search_call> access_programs acknowledged_safety_checks action actions add allowed_callers allowed_tools always
    annotations approval_request_id approve approximate arguments async attributes audio authorization background
    background_options best_of button bytes call_id caller caller_id caption categories city code command commands
    compact_threshold comparison_response_id completion_window complexity compression container_id content context
    context_compression context_management continuation_id country crop current_time custom cyber data deadline
    defer_loading definition description detail diff dimensions display_height display_width domain domain_secrets
    duration_seconds echo effort embedding_weight encoding_format encrypted_content end_index end_seconds env
    environment error execution exit_code experimental external_web_access file file_data file_id filename filters
    fingerprint format fps frame_count frame_duration_ms frames frequency_penalty function function_call functions
    generate_summary grammar has_audio headers height hybrid_search id image image_height image_settings image_url
    image_width include include_obfuscation include_usage index input input_audio input_fidelity input_image_mask
    input_schema input_tokens instructions json_schema key keys logit_bias logprob logprobs logs max_completion_tokens
    max_num_results max_output_length max_output_tokens max_results max_tokens max_tool_calls media_type memory_limit
    message messages metadata modalities mode model moderation moderation_details moderation_stage n name namespace
    never operation outcome output output_compression output_format output_schema output_tokens outputs
    parallel_tool_calls param parameters partial_images path pattern pending_safety_checks persistent personality phase
    policy prediction presence_penalty prewarm prompt_cache_breakpoint prompt_cache_key prompt_cache_options
    prompt_cache_retention quality queries query ranker ranking_options read_only reason reasoning reasoning_effort
    reasoning_tokens reference refusal region remove replace require_approval response_format result results
    revised_prompt role routing_key safety_identifier sample_rate schema score score_threshold scroll_x scroll_y
    search_content_types search_context_size seed server_description server_label service_tier size skills snippet
    source source_fps source_website_url sources speed start_index start_seconds status stderr stdout stop
    storage_routing store stream stream_format stream_options strict style suffix summary svg svg_usage syntax
    temperature text text_weight thumbnail_height thumbnail_url thumbnail_width timeout_ms timestamp_seconds timezone
    title token tool_call_id tool_calls tool_choice tool_names tools top_logprobs top_p total_tokens truncation ttl type
    url user user_location value variables verbosity version video_id voice width working_directory x y
